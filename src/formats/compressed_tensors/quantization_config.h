#pragma once

// A source's `quantization_config`, as it is read.

#include <optional>
#include <string>
#include <vector>

#include "base/fields.h"
#include "formats/compressed_tensors/quantized_layout.h"
#include "formats/modelopt/modelopt_settings.h"
#include "formats/released/gptq_settings.h"
#include "tensors/module_pattern.h"

namespace shardpress {

/// Read compressed-tensors' `QuantizationArgs`. Throw `InputError` at a format that is not known.
[[nodiscard]] WeightFormat read_weight_format(const Fields& arguments);
[[nodiscard]] InputFormat read_input_format(const Fields& arguments);

/// The `scale_dtype` in a group's arguments; empty for the model's type.
[[nodiscard]] std::string scale_dtype_name(ScaleKind kind);
/// The type that a config.json declares.
[[nodiscard]] std::optional<FloatType> declared_type(const Fields& model_config);
/// The type in which a loader holds a model: the config's, or else that of its largest float
/// tensor.
template <class TensorsByName>
[[nodiscard]] FloatType type_of_model(const Fields& config, const TensorsByName& tensors) {
  if (const std::optional<FloatType> type = declared_type(config)) return *type;
  std::pair largest{Index{0}, FloatType::kBF16};
  for (const auto& [name, tensor] : tensors) {
    if (const auto type = float_type_of(tensor.dtype))
      largest = std::max(largest, {tensor.bytes(), *type});
  }
  return largest.second;
}
/// Whether a config.json has its `quantization_config` inside `text_config` alone.
[[nodiscard]] bool nests_quantization_config(const Fields& model_config);
/// The `quantization_config`, wherever it is; an empty object if there is none.
[[nodiscard]] Fields quantization_fields(const Fields& model_config);

class QuantizationConfig {
 public:
  /// Throws `InputError` at anything that cannot be decoded or applied. Native FP8 and Model
  /// Optimizer's layers decode to `model_type`.
  QuantizationConfig(const Fields& config, const std::string& file,
                     FloatType model_type = FloatType::kBF16);

  /// The layout that is declared for a module; null for a dense one. Releases need not list all of
  /// those, so ask `stored_layout` of a checkpoint.
  [[nodiscard]] const QuantizedLayout* layout_of(const std::string& module) const;
  /// Nothing unless the checkpoint has the module's scales, and the config explains them.
  [[nodiscard]] std::optional<QuantizedLayout> stored_layout(const Checkpoint& source,
                                                             const std::string& module) const;
  /// Set for GPTQ and AWQ, whose layers have no layout until they are repacked.
  [[nodiscard]] const std::optional<GptqSettings>& gptq() const { return gptq_; }
  [[nodiscard]] const std::optional<ModelOptSettings>& modelopt() const { return modelopt_; }
  /// The grid of the KV cache, with one stored scale per block for keys, and one for values.
  [[nodiscard]] const std::optional<Grid>& kv_cache() const { return kv_cache_; }
  [[nodiscard]] Dialect cache_dialect() const {
    return modelopt_ ? Dialect::kModelOpt : Dialect::kCompressedTensors;
  }

 private:
  struct Target {
    ModulePattern pattern;
    QuantizedLayout layout;
  };

  void read_groups(const Fields& config, const std::string& file);

  std::vector<Target> targets_;
  std::vector<ModulePattern> ignore_;
  std::optional<Grid> kv_cache_;
  std::optional<GptqSettings> gptq_;
  std::optional<ModelOptSettings> modelopt_;
};

}  // namespace shardpress
