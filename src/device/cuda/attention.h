#pragma once

#include "device/cuda/blas.h"

namespace shardpress::cuda {

/// As in `Backend`.
void attend(const Attention& attention, Backend& device, const GemmQueue& multiplier);

}  // namespace shardpress::cuda
