#pragma once

#include <cuda_runtime_api.h>

#include "device/backend.h"

namespace shardpress::cuda {

/// Implements `Backend::repeat_gemm`.
void repeat_gemm(const Gemm& first, Repeats repeats, cudaStream_t stream);

void launch(const Kernel& kernel, cudaStream_t stream);

/// Whether the current GPU can run this build's kernels.
[[nodiscard]] cudaError_t probe_kernels();

}  // namespace shardpress::cuda
