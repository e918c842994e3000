#pragma once

// The values of `quant_algo` in Model Optimizer's layout, and the schemes that they stand for.

#include <string>
#include <string_view>
#include <vector>

#include "formats/compressed_tensors/quantized_layout.h"

namespace shardpress {

inline constexpr const char* kModelOptFileName = "hf_quant_config.json";
inline constexpr const char* kModelOptMixed = "MIXED_PRECISION";

struct ModelOptAlgorithm {
  enum class Support {
    kWritten,
    kRead,
    /// Its inputs are quantized too, in a way that no scheme describes.
    kWeightsRead,
  };

  std::string_view name;
  std::string_view scheme;
  Support support;
  /// Whether the scheme has a scale per row, in place of its usual groups.
  bool by_row = false;
};

/// Null for an unknown name. Case does not matter.
[[nodiscard]] const ModelOptAlgorithm* modelopt_algorithm_named(const std::string& name);
/// Requires the layout of a scheme that is written.
[[nodiscard]] const ModelOptAlgorithm& modelopt_algorithm_of(const QuantizedLayout& layout);
/// The names of the schemes that are written.
[[nodiscard]] std::vector<std::string> modelopt_schemes();

}  // namespace shardpress
