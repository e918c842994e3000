#pragma once

// The places in which releases describe their quantization.

#include "tensors/checkpoint.h"

namespace shardpress {

/// Gives compressed tensors a `quantization_config` if they have none, from `compression_config`
/// or from the file beside an old model of GPTQ, AWQ or Model Optimizer. Throws `InputError`.
void adopt_older_description(Checkpoint& stored);

/// Removes from a model's config all that says how its weights are quantized.
void erase_descriptions(Json& config);

/// Whether a model's config says by `expert_dtype`, or by its default, how experts are quantized.
[[nodiscard]] bool has_expert_type(const Json& config);

}  // namespace shardpress
