#pragma once

#include <cusolverDn.h>

#include <string>

#include "device/cuda/queue.h"

namespace shardpress::cuda {

/// cuSOLVER's Cholesky factorization, through its interface with 64-bit sizes.
class Cholesky {
 public:
  Cholesky(Backend& device, const Queue& queue);

  [[nodiscard]] static std::string describe();

  /// Implements `Backend::cholesky`.
  void factor(Matrix matrix, std::int32_t* failed);
  [[nodiscard]] Index device_bytes(Index size) const;

 private:
  struct Workspace {
    std::size_t on_device = 0;
    std::size_t on_host = 0;
  };

  [[nodiscard]] Workspace workspace_for(Matrix matrix) const;

  Backend& device_;
  const Queue& queue_;
  Handle<cusolverDnHandle_t, cusolverDnDestroy> handle_;
  Handle<cusolverDnParams_t, cusolverDnDestroyParams> parameters_;
  Bytes host_workspace_;
};

}  // namespace shardpress::cuda
