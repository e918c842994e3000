#pragma once

#include "device/cuda/blas.h"

namespace shardpress::cuda {

/// Implements `Backend::attend`.
void attend(const Attention& attention, Backend& device, const GemmQueue& gemm_queue);

}  // namespace shardpress::cuda
