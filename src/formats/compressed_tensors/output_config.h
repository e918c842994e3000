#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/compressed_tensors/quantized_layout.h"

namespace shardpress {

/// What a config declares. Its lists hold entries as they will be written.
struct QuantizationSummary {
  struct Group {
    QuantizedLayout layout;
    bool activation_order = false;
    std::vector<std::string> targets;
  };

  /// There are no groups if only the KV cache is quantized, and native FP8 has just one.
  std::vector<Group> groups;
  std::vector<std::string> ignore;
  /// Native FP8 has a second list, for vLLM and SGLang.
  std::vector<std::string> ignored_layers;
  /// The layout that the top-level `format` names, if not the one that the groups imply.
  std::optional<QuantizedLayout> top_format;
  /// Whether to add the group that makes transformers merge dense experts as they are.
  bool passes_dense_experts = false;
  bool fp8_kv_cache = false;
  bool is_for_trtllm = false;

  [[nodiscard]] Dialect dialect() const {
    return groups.empty() ? Dialect::kCompressedTensors : groups.front().layout.dialect;
  }
};

/// Declares the type of a model and of its parts.
void declare_type(Json& config, FloatType type);

/// The text of the output's config.json: the source's, with only its type and its
/// `quantization_config` changed.
[[nodiscard]] std::string make_output_config(
    const Json& source, std::optional<FloatType> cast,
    const std::optional<QuantizationSummary>& quantization);

}  // namespace shardpress
