#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "base/range.h"

namespace shardpress::cuda {

/// Throws a `Fault`. `what` says what was being done, as "copying to the GPU".
[[noreturn]] void fail(const char* what, const std::string& cause);
/// Throws a `RunError` for exhausted device memory.
[[noreturn]] void fail_for_memory(const std::string& cause);

void check(cudaError_t status, const char* what);
/// Reports an earlier kernel's fault, which fails every later library call with a misleading error.
void check_earlier_work();

/// Narrows a size for a library's 32-bit argument, and throws a `Fault` if it does not fit.
[[nodiscard]] int as_int(Index value, const char* what);

template <auto Destroy>
struct Destroyer {
  template <class Pointer>
  void operator()(Pointer handle) const noexcept {
    static_cast<void>(Destroy(handle));
  }
};

/// Owns a handle of a C library.
template <class Pointer, auto Destroy>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroyer<Destroy>>;

}  // namespace shardpress::cuda
