#pragma once

// Model Optimizer's description of a checkpoint, as it is read.

#include <map>
#include <optional>
#include <string>

#include "base/fields.h"
#include "formats/modelopt/algorithms.h"

namespace shardpress {

/// Whether this is the flat form in config.json, or the nested one of hf_quant_config.json.
[[nodiscard]] bool is_modelopt_description(const Fields& description);

class ModelOptSettings {
 public:
  /// Takes either form. Throws `InputError` at an algorithm that cannot be decoded.
  ModelOptSettings(const Fields& description, FloatType model_type);

  /// Null for a module that is excluded, or that a mix does not list.
  [[nodiscard]] const QuantizedLayout* layout_of(const std::string& module) const;
  /// Nothing unless the checkpoint has the module's scales. Engines read exclusions in different
  /// ways, so these are not consulted.
  [[nodiscard]] std::optional<QuantizedLayout> stored_layout(const Checkpoint& source,
                                                             const std::string& module) const;
  [[nodiscard]] bool has_fp8_cache() const { return has_fp8_cache_; }
  /// What engines quantize in a way that `eval` cannot, such as "the inputs of W4A8_AWQ"; or empty.
  [[nodiscard]] const std::string& unsimulated() const { return unsimulated_; }

 private:
  [[nodiscard]] QuantizedLayout read_layout(const Fields& entry, FloatType model_type);
  void read_cache(const Fields& settings);
  [[nodiscard]] const QuantizedLayout* listed_layout(std::string module) const;

  /// Set unless the layers differ.
  std::optional<QuantizedLayout> common_;
  std::map<std::string, QuantizedLayout> layers_;
  std::vector<std::string> excluded_;
  bool has_fp8_cache_ = false;
  std::string unsimulated_;
};

}  // namespace shardpress
