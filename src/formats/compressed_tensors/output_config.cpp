#include "formats/compressed_tensors/output_config.h"

#include <nlohmann/json.hpp>

#include "formats/compressed_tensors/quantization_config.h"
#include "formats/modelopt/modelopt_output.h"
#include "formats/released/description.h"

namespace shardpress {
namespace {

// Null members are left out, because older releases of compressed-tensors reject newer keys.
Json grid_arguments(const Grid& grid, const char* strategy) {
  return {{"num_bits", grid.bits},
          {"type", grid.floating ? "float" : "int"},
          {"strategy", strategy},
          {"symmetric", true},
          {"dynamic", false}};
}

Json group_arguments(const Grid& grid, Index size, ScaleKind scales) {
  Json arguments = grid_arguments(grid, scales == ScaleKind::kE4M3 ? "tensor_group" : "group");
  arguments["group_size"] = size;
  if (scales != ScaleKind::kFloat) arguments["scale_dtype"] = scale_dtype_name(scales);
  return arguments;
}

Json weight_arguments(const WeightFormat& format, bool activation_order) {
  Json arguments;
  if (format.granularity == Granularity::kGroup) {
    arguments = group_arguments(format.grid, format.group_size, format.scales);
    if (activation_order) arguments["actorder"] = "weight";
  } else if (format.granularity == Granularity::kBlock) {
    arguments = grid_arguments(format.grid, "block");
    arguments["block_structure"] = {format.block_rows, format.group_size};
  } else {
    arguments = grid_arguments(format.grid,
                               format.granularity == Granularity::kTensor ? "tensor" : "channel");
  }
  arguments["symmetric"] = format.symmetric;
  return arguments;
}

Json input_arguments(const std::optional<InputFormat>& format) {
  if (!format) return nullptr;
  Json arguments = format->group_size > 0
                       ? group_arguments(format->grid, format->group_size, format->scales)
                       : grid_arguments(format->grid, format->dynamic ? "token" : "tensor");
  arguments["dynamic"] = format->scales == ScaleKind::kE4M3 ? Json("local") : Json(format->dynamic);
  return arguments;
}

Json make_group(const QuantizationSummary::Group& group) {
  return {{"targets", group.targets},
          {"format", group.layout.codec()->name},
          {"weights", weight_arguments(group.layout.weights, group.activation_order)},
          {"input_activations", input_arguments(group.layout.inputs)},
          {"output_activations", nullptr}};
}

Json make_groups(const QuantizationSummary& summary) {
  Json all = Json::object();
  const auto add = [&](const Json& group) { all["group_" + std::to_string(all.size())] = group; };
  for (const QuantizationSummary::Group& group : summary.groups) add(make_group(group));
  // transformers fails on a config without groups.
  if (all.empty()) add({{"targets", Json::array()}, {"format", "dense"}, {"weights", nullptr}});
  // transformers merges experts by the first group whose expression has "experts" in it, and takes
  // dense ones only for an FP8 group. This group matches no layer.
  if (summary.passes_dense_experts) {
    add(make_group({.layout = QuantizedLayout::of(scheme_named("FP8_DYNAMIC")),
                    .targets = {"re:experts_are_dense$"}}));
  }
  return all;
}

std::string_view top_format(const QuantizationSummary& summary) {
  if (summary.top_format) return summary.top_format->codec()->name;
  if (summary.groups.empty()) return "dense";
  const std::string_view first = summary.groups.front().layout.codec()->name;
  const auto is_alike = [&](const auto& group) { return group.layout.codec()->name == first; };
  return std::ranges::all_of(summary.groups, is_alike) ? first : "mixed-precision";
}

Json make_compressed_tensors(const QuantizationSummary& summary) {
  return {{"quant_method", "compressed-tensors"},
          {"format", top_format(summary)},
          {"quantization_status", "compressed"},
          {"config_groups", make_groups(summary)},
          {"ignore", summary.ignore},
          {"kv_cache_scheme", summary.fp8_kv_cache ? grid_arguments(fp8_grid(), "tensor") : Json()},
          {"sparsity_config", Json::object()},
          {"transform_config", Json::object()}};
}

Json make_native_fp8(const QuantizationSummary& summary) {
  const WeightFormat& format = summary.groups.front().layout.weights;
  return {{"quant_method", "fp8"},
          {"fmt", "e4m3"},
          {"activation_scheme", "dynamic"},
          {"weight_block_size", {format.block_rows, format.group_size}},
          {"modules_to_not_convert", summary.ignore},
          {"ignored_layers", summary.ignored_layers}};
}

}  // namespace

void declare_type(Json& config, FloatType type) {
  // Keep the source's spelling, since its readers may know no other.
  const auto replace = [&](Json& section) {
    bool found = false;
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (!section.contains(key)) continue;
      section[key] = torch_name(type);
      found = true;
    }
    return found;
  };
  if (!replace(config)) config["torch_dtype"] = torch_name(type);
  for (const auto& member : config.items()) {
    if (member.key().ends_with("_config")) replace(member.value());
  }
}

std::string make_output_config(const Json& source, std::optional<FloatType> cast,
                               const std::optional<QuantizationSummary>& quantization) {
  Json config = source;
  if (cast) declare_type(config, *cast);
  // This key names the source's file of weights.
  config.erase("transformers_weights");
  const bool names_expert_type = has_expert_type(source);
  erase_descriptions(config);
  if (!quantization) return pretty(config);
  const bool native = quantization->dialect() == Dialect::kNativeFp8;
  config["quantization_config"] = native ? make_native_fp8(*quantization)
                                  : quantization->dialect() == Dialect::kModelOpt
                                      ? make_modelopt_config(*quantization)
                                      : make_compressed_tensors(*quantization);
  // Without the key, vLLM takes the experts of DeepSeek-V4 for FP4.
  if (native && names_expert_type) config["expert_dtype"] = "fp8";
  return pretty(config);
}

}  // namespace shardpress
