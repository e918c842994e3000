#pragma once

#include "device/cuda/blas.h"

namespace shardpress::cuda {

/// Implements `Backend::attend`.
void attend(const Attention& attention, Backend& device, const GemmQueue& gemm_queue);

/// The same for one group of samples, if `is_fused_on_gpu`.
void attend_fused(const Attention& attention, const SampleGroup& group, Backend& device,
                  cudaStream_t stream);

}  // namespace shardpress::cuda
