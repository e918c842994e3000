#pragma once

// The CUDA back end is a shared object, so that one installation serves machines without CUDA, and
// so that a run on the CPU does not load its libraries.

#include "device/select.h"

namespace shardpress {

/// Collective. Creates the CUDA back end, which the caller owns.
using OpenBackend = Backend*(const Cluster& cluster, const DeviceRequest& request, Log& log);

/// What the module exports, as `shardpress_module`.
struct Module {
  /// A hash of the headers that the program and the module share.
  const char* interface;
  OpenBackend* open;
  /// The versions of the libraries, in a line for CUDA and one for NCCL. It needs no GPU.
  std::string (*describe_libraries)();
};

/// Loads the CUDA module, which is never unloaded. Throws `InputError`.
[[nodiscard]] const Module& load_cuda_module();

/// The BLAS, CUDA and NCCL in use, a line for each, or why there is no CUDA.
[[nodiscard]] std::string describe_device_libraries();

}  // namespace shardpress
