#include "formats/modelopt/modelopt_settings.h"

#include <fnmatch.h>

#include "base/remedies.h"
#include "base/strings.h"

namespace shardpress {
namespace {

// vLLM runs such an export of NVFP4 without quantizing inputs.
bool has_only_weights(const Fields& settings) {
  const Fields groups = settings.object("config_groups");
  const std::vector<std::string> names = groups.keys();
  return !names.empty() && std::ranges::none_of(names, [&](const std::string& name) {
    return groups.object(name).has("input_activations");
  });
}

}  // namespace

bool is_modelopt_description(const Fields& description) {
  if (description.has("quant_method"))
    return lower_case(description.text("quant_method")).starts_with("modelopt");
  return description.has("quant_algo") || description.has_content("quantization");
}

ModelOptSettings::ModelOptSettings(const Fields& description, FloatType model_type) {
  const Fields settings =
      description.has("quantization") ? description.object("quantization") : description;
  excluded_ = settings.texts(settings.has("ignore") ? "ignore" : "exclude_modules");
  read_cache(settings);
  if (!settings.has("quant_algo")) return;
  if (lower_case(settings.text("quant_algo")) != lower_case(kModelOptMixed)) {
    common_ = read_layout(settings, model_type);
    if (common_->weights.scales == ScaleKind::kE4M3 && has_only_weights(settings))
      common_->inputs.reset();
    return;
  }
  const Fields layers = settings.object("quantized_layers");
  for (const std::string& name : layers.keys())
    layers_.emplace(name, read_layout(layers.object(name), model_type));
}

QuantizedLayout ModelOptSettings::read_layout(const Fields& entry, FloatType model_type) {
  const auto refusal = [&](const std::string& key, const std::string& value) {
    return entry.error(key, "is " + value + ", which cannot be read", kDecompressElsewhere);
  };
  const std::string name = entry.text("quant_algo");
  const ModelOptAlgorithm* algorithm = modelopt_algorithm_named(name);
  if (algorithm == nullptr) throw refusal("quant_algo", "'" + name + "'");
  if (entry.flag("has_zero_point", false)) throw refusal("has_zero_point", "true");
  if (algorithm->support == ModelOptAlgorithm::Support::kWeightsRead)
    unsimulated_ = "the inputs of " + name;

  QuantizedLayout layout =
      QuantizedLayout::of_modelopt(scheme_named(algorithm->scheme), model_type);
  WeightFormat& format = layout.weights;
  if (algorithm->by_row) format = {format.grid, Granularity::kChannel};
  if (format.group_size == 0) return layout;
  format.group_size = entry.count("group_size", format.group_size);
  if (format.grid == fp4_grid() && format.group_size % 8 != 0)
    throw refusal("group_size", std::to_string(format.group_size));
  if (format.granularity == Granularity::kBlock) format.block_rows = format.group_size;
  if (layout.inputs) layout.inputs->group_size = format.group_size;
  return layout;
}

void ModelOptSettings::read_cache(const Fields& settings) {
  std::string name = settings.text("kv_cache_quant_algo", "");
  if (settings.is_text("kv_cache_scheme")) {
    name = settings.text("kv_cache_scheme");
  } else if (settings.has("kv_cache_scheme")) {
    const Fields scheme = settings.object("kv_cache_scheme");
    name = (scheme.text("type", "") == "float" ? "FP" : "INT") +
           std::to_string(scheme.count("num_bits"));
  }
  has_fp8_cache_ = lower_case(name) == "fp8";
  if (!has_fp8_cache_ && !name.empty() && lower_case(name) != "none")
    unsimulated_ = "a KV cache in " + name;
}

// A mix lists a block's experts as one module.
const QuantizedLayout* ModelOptSettings::listed_layout(std::string module) const {
  if (common_) return &*common_;
  for (;; module.resize(module.rfind('.'))) {
    if (const auto found = layers_.find(module); found != layers_.end()) return &found->second;
    if (module.find('.') == module.npos) return nullptr;
  }
}

const QuantizedLayout* ModelOptSettings::layout_of(const std::string& module) const {
  const bool is_excluded = std::ranges::any_of(excluded_, [&](const std::string& entry) {
    return ::fnmatch(entry.c_str(), module.c_str(), 0) == 0 || module.starts_with(entry + '.');
  });
  return is_excluded ? nullptr : listed_layout(module);
}

std::optional<QuantizedLayout> ModelOptSettings::stored_layout(const Checkpoint& source,
                                                               const std::string& module) const {
  const QuantizedLayout* listed = listed_layout(module);
  if (listed == nullptr) return std::nullopt;
  QuantizedLayout layout = *listed;
  // Blocks that were taken over from a native FP8 release keep the name of their scales.
  if (layout.weights.granularity == Granularity::kBlock && !layout.is_stored(source, module))
    layout.native_scale = "weight_scale_inv";
  return layout.is_stored(source, module) ? std::optional(layout) : std::nullopt;
}

}  // namespace shardpress
