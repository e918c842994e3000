#pragma once

// Model Optimizer's description of an output, which it writes twice.

#include <optional>
#include <string>
#include <vector>

#include "formats/compressed_tensors/output_config.h"

namespace shardpress {

/// The `quantization_config` of config.json. The targets of `summary` are plain module names.
[[nodiscard]] Json make_modelopt_config(const QuantizationSummary& summary);
/// The text of hf_quant_config.json.
[[nodiscard]] std::string make_modelopt_file(const QuantizationSummary& summary);

/// Sorted entries for the dense modules, each for the widest subtree that has no quantized one.
[[nodiscard]] std::vector<std::string> list_exclusions(const std::vector<std::string>& dense,
                                                       const std::vector<std::string>& quantized);
/// A quantized module that vLLM would take to be excluded, if there is one.
[[nodiscard]] std::optional<std::string> find_wrongly_excluded(
    const std::vector<std::string>& entries, const std::vector<std::string>& quantized);

}  // namespace shardpress
