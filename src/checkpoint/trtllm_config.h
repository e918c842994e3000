#pragma once

// TensorRT-LLM's config.json, from and to Hugging Face's.

#include "checkpoint/model_tensors.h"

namespace shardpress {

/// Throws `InputError` unless the layout has a place for this kind of model.
void check_trtllm_family(const Fields& config);
/// All but its type, mapping and quantization.
[[nodiscard]] Json trtllm_config_of(const ModelTensors& model, const Architecture& architecture);
/// Throws `InputError`.
[[nodiscard]] Json config_from_trtllm(const ModelTensors& checkpoint, bool has_head);

}  // namespace shardpress
