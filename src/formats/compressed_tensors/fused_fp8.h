#pragma once

// Experts that are released fused and in native FP8, with their scales fused likewise.

#include "formats/model_tensors.h"

namespace shardpress {

[[nodiscard]] bool has_fused_fp8(const Checkpoint& stored);

/// Gives each expert and projection its own codes and scales. Throws `InputError`.
[[nodiscard]] ModelTensors split_fused_fp8(ModelTensors model);

}  // namespace shardpress
