#pragma once

// Experts as gpt-oss is released: fused, in MXFP4, as `*_blocks` and `*_scales`.

#include "formats/model_tensors.h"

namespace shardpress {

[[nodiscard]] bool has_mxfp4_experts(const Checkpoint& stored);

/// Gives each expert and projection its own bias, and its codes and scales as compressed-tensors
/// stores them. Throws `InputError`.
[[nodiscard]] ModelTensors split_mxfp4_experts(ModelTensors model);

}  // namespace shardpress
