#pragma once

// TensorRT-LLM's config.json, from and to Hugging Face's.

#include "formats/model_tensors.h"

namespace shardpress {

/// Throws `InputError` unless the layout has a place for this kind of model.
void check_trtllm_family(const Fields& config);
/// The same, and also if TensorRT-LLM's config would make another model of it.
void check_trtllm_source(const Fields& config);
/// All but its type, mapping and quantization.
[[nodiscard]] Json trtllm_config_of(const ModelTensors& model, const Architecture& architecture);
/// Throws `InputError`.
[[nodiscard]] Json config_from_trtllm(const ModelTensors& checkpoint, bool has_head);

}  // namespace shardpress
