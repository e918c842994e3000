#include "io/hdf5_library.h"

#include <charconv>
#include <string_view>

namespace shardpress {
namespace {

std::recursive_mutex& library_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

herr_t note_failure(unsigned /*depth*/, const H5E_error2_t* error, void* into) {
  Hdf5Failure& failure = *static_cast<Hdf5Failure*>(into);
  if (error->min_num == H5E_TRUNCATED) failure.is_truncated = true;
  // `errno` itself does not survive the library's cleaning up.
  constexpr std::string_view kLabel = "errno = ";
  const std::string_view text = error->desc == nullptr ? "" : error->desc;
  if (const std::size_t at = text.rfind(kLabel); at != std::string_view::npos) {
    std::from_chars(text.data() + at + kLabel.size(), text.data() + text.size(), failure.number);
  }
  return 0;
}

}  // namespace

Hdf5Lock::Hdf5Lock() : lock_(library_mutex()) {
  // A file that failed to close, as on a full disk, would crash the library's exit handler.
  [[maybe_unused]] static const herr_t once = H5dont_atexit();
  // Whether the library prints its errors is set for each thread.
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
}

Hdf5Handle::~Hdf5Handle() {
  if (id_ < 0) return;
  const Hdf5Lock lock;
  H5Idec_ref(id_);
}

Hdf5Failure last_hdf5_failure() {
  Hdf5Failure failure;
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, note_failure, &failure);
  return failure;
}

Hdf5Handle hdf5_file_access() {
  Hdf5Handle access(H5Pcreate(H5P_FILE_ACCESS));
  // Locks fail on Lustre and NFS, and a file is never read while it is written.
  if (H5Pset_file_locking(access.get(), false, true) < 0) throw std::bad_alloc();
  return access;
}

std::vector<std::string> hdf5_name_parts(const std::string& name) {
  std::vector<std::string> parts;
  for (const Path& part : Path(name).relative_path()) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

}  // namespace shardpress
