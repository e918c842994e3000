#pragma once

// The state that every entry point consults: the current device, and errors.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string_view>
#include <unordered_map>

#include "emulation/core/report.h"

namespace emulation {

/// The error that keeps any GPU from being used, or `cudaSuccess`.
[[nodiscard]] cudaError_t driver_status();

/// Begins a call that uses the device: returns the driver's error or the sticky one, if any.
[[nodiscard]] cudaError_t enter();

/// Returns `error`, and keeps it for `cudaGetLastError`.
cudaError_t remember(cudaError_t error);

/// Runs the body of a runtime call, unless the device is unusable.
template <class Body>
cudaError_t on_device(const Body& body) {
  const cudaError_t status = enter();
  return remember(status == cudaSuccess ? body() : status);
}

/// The current device and the last error belong to the calling thread, as in CUDA.
[[nodiscard]] int& current_device();
[[nodiscard]] cudaError_t& last_error();

/// A kernel's fault. Once it is set, the device does no more work.
[[nodiscard]] cudaError_t& sticky_error();

/// The living objects behind one kind of opaque handle.
template <class Handle, class Object>
class Handles {
 public:
  static Handle create(Object object = {}) {
    // Small numbers stand for the default streams. None is used twice, so stale handles show.
    static std::uintptr_t next = 16;
    const auto handle = reinterpret_cast<Handle>(++next);  // NOLINT(performance-no-int-to-ptr)
    objects().emplace(handle, std::move(object));
    return handle;
  }

  static Object& get(Handle handle, std::string_view call) {
    const auto found = objects().find(handle);
    require(found != objects().end(), "{} was given a null or destroyed handle", call);
    return found->second;
  }

  static void destroy(Handle handle, std::string_view call) {
    get(handle, call);
    objects().erase(handle);
  }

 private:
  static auto& objects() { return permanent<std::unordered_map<Handle, Object>>(); }
};

}  // namespace emulation
