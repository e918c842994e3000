#pragma once

#include <memory>

#include "device/backend.h"

namespace shardpress {

/// The CPU back end: oneDNN's GEMM, OpenMP threads, SIMD chosen at run time, and MPI. Several
/// threads may launch kernels on it at once.
[[nodiscard]] std::unique_ptr<Backend> make_cpu_backend(const Cluster& cluster, int threads);

/// Collective. This rank's even share of the cores that it may run on.
[[nodiscard]] int share_of_cores(const Cluster& cluster);

}  // namespace shardpress
