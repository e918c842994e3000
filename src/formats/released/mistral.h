#pragma once

// Mistral's own format: params.json, and weights in consolidated*.safetensors.

#include "formats/model_tensors.h"

namespace shardpress {

/// The file of weights, or their index, if a model is to be read in this format. A folder that also
/// holds a Hugging Face copy is read as that, unless the file was named.
[[nodiscard]] std::optional<Path> find_mistral_weights(const ModelLocation& location);

/// The model as Hugging Face has it. Throws `InputError`.
[[nodiscard]] ModelTensors read_mistral(const ModelTensors& stored);

/// The config.json for a params.json, without its `dtype`. Keys that it does not know are listed in
/// `notes`. Throws `InputError` at a model that transformers has no class for.
[[nodiscard]] Json translate_params(const Json& json, const Path& file,
                                    std::vector<std::string>& notes);

}  // namespace shardpress
