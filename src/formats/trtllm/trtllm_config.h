#pragma once

// TensorRT-LLM's config.json, from and to Hugging Face's.

#include "formats/model_tensors.h"

namespace shardpress {

/// Throws `InputError` unless the layout has a place for this kind of model.
void check_trtllm_family(const Fields& config);
/// `check_trtllm_family`, which also throws if TensorRT-LLM's config would describe another model.
void check_trtllm_source(const Fields& config);
/// TensorRT-LLM's config of the model, without its type, mapping and quantization.
[[nodiscard]] Json trtllm_config_of(const ModelTensors& model, const Architecture& architecture);
/// Hugging Face's config of a TensorRT-LLM checkpoint. Throws `InputError`.
[[nodiscard]] Json config_from_trtllm(const ModelTensors& checkpoint, bool has_head);

}  // namespace shardpress
