#pragma once

// What the HDF5 reader and writer share. Nothing else includes this.

#include <hdf5.h>

#include <mutex>
#include <type_traits>

#include "io/hdf5.h"

namespace shardpress {

static_assert(std::is_same_v<hid_t, std::int64_t>);

/// Must be held around all calls of the library, which is not thread-safe in every build and would
/// print its errors. It can be nested.
class Hdf5Lock {
 public:
  Hdf5Lock();

 private:
  std::scoped_lock<std::recursive_mutex> lock_;
};

/// Why this thread's last call of the library failed. The next call erases that.
struct Hdf5Failure {
  /// The `errno` value, if a system call was the cause.
  int number = 0;
  bool is_truncated = false;
};
[[nodiscard]] Hdf5Failure last_hdf5_failure();

/// The properties with which to open or create a file.
[[nodiscard]] Hdf5Handle hdf5_file_access();

/// The parts of an object's path: "a", "b" and "c" for "/a/b/c".
[[nodiscard]] std::vector<std::string> hdf5_name_parts(const std::string& name);

template <class T>
[[nodiscard]] hid_t hdf5_type_of() {
  if constexpr (std::is_same_v<T, float>) {
    return H5T_NATIVE_FLOAT;
  } else if constexpr (std::is_same_v<T, double>) {
    return H5T_NATIVE_DOUBLE;
  } else if constexpr (std::is_same_v<T, std::uint8_t>) {
    return H5T_NATIVE_UINT8;
  } else {
    static_assert(std::is_same_v<T, Index>);
    return H5T_NATIVE_INT64;
  }
}

}  // namespace shardpress
