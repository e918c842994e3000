#pragma once

// Model Optimizer's description of an output, which it writes twice.

#include <string>

#include "formats/compressed_tensors/output_config.h"

namespace shardpress {

/// The `quantization_config` of config.json. The targets of `summary` are plain module names.
[[nodiscard]] Json make_modelopt_config(const QuantizationSummary& summary);
/// The text of hf_quant_config.json.
[[nodiscard]] std::string make_modelopt_file(const QuantizationSummary& summary);

}  // namespace shardpress
