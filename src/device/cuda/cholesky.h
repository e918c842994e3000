#pragma once

#include <cusolverDn.h>

#include <string>

#include "device/cuda/blas.h"

namespace shardpress::cuda {

/// cuSOLVER's Cholesky factorization, through its interface with 64-bit sizes.
class Cholesky {
 public:
  Cholesky(Backend& device, const GemmQueue& queues);

  [[nodiscard]] static std::string describe();

  /// Implements `Backend::cholesky_all`, with the matrices spread over the queues.
  void factor(std::span<const Factorization> problems);
  [[nodiscard]] Index device_bytes(Index size) const;

 private:
  struct Workspace {
    std::size_t on_device = 0;
    std::size_t on_host = 0;
  };
  /// What one queue factors with.
  struct Solver {
    Handle<cusolverDnHandle_t, cusolverDnDestroy> handle;
    Handle<cusolverDnParams_t, cusolverDnDestroyParams> parameters;
    Bytes host_workspace;
  };

  [[nodiscard]] Workspace workspace_for(Matrix matrix) const;

  Backend& device_;
  const GemmQueue& queues_;
  std::vector<Solver> solvers_;
};

}  // namespace shardpress::cuda
