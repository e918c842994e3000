#include "formats/modelopt/modelopt_output.h"

#include <nlohmann/json.hpp>

#include "formats/modelopt/algorithms.h"

namespace shardpress {
namespace {

// Engines know the layout by the name. The version is that of the export which ours is tested
// against.
Json modelopt_producer() { return {{"name", "modelopt"}, {"version", "0.49.0"}}; }

Json modelopt_entry(const QuantizedLayout& layout) {
  Json entry{{"quant_algo", modelopt_algorithm_of(layout).name}};
  if (layout.weights.group_size > 0) entry["group_size"] = layout.weights.group_size;
  // Smoothing is always folded into the layer before.
  if (layout.pairs_rows()) entry.update({{"has_zero_point", false}, {"pre_quant_scale", false}});
  return entry;
}

// The keys that the two descriptions share.
Json modelopt_algorithms(const QuantizationSummary& summary) {
  if (summary.groups.size() == 1) {
    Json entry = modelopt_entry(summary.groups.front().layout);
    // Some releases of TensorRT-LLM know only this earlier spelling.
    if (summary.is_for_trtllm && entry.at("quant_algo") == "FP8_PB_WO")
      entry["quant_algo"] = "fp8_pb_wo";
    return entry;
  }
  Json layers = Json::object();
  for (const QuantizationSummary::Group& group : summary.groups) {
    const Json entry = modelopt_entry(group.layout);
    for (const std::string& module : group.targets) layers[module] = entry;
  }
  return {{"quant_algo", kModelOptMixed}, {"quantized_layers", layers}};
}

Json static_codes(const Grid& grid) {
  return {{"dynamic", false}, {"num_bits", grid.bits}, {"type", grid.floating ? "float" : "int"}};
}

Json modelopt_group(const QuantizedLayout& layout, std::vector<std::string> targets) {
  const WeightFormat& format = layout.weights;
  Json weights = static_codes(format.grid);
  if (format.granularity == Granularity::kGroup) weights["group_size"] = format.group_size;
  if (format.scales == ScaleKind::kPowerOfTwo) weights["strategy"] = "group";
  Json inputs = weights;
  inputs["dynamic"] = layout.inputs && !layout.inputs->has_stored_scale();
  if (format.granularity == Granularity::kChannel) {
    weights["strategy"] = "channel";
    inputs["strategy"] = "token";
  }
  const bool has_blocks = format.granularity == Granularity::kBlock;
  if (has_blocks)
    weights.update(
        {{"strategy", "block"}, {"block_structure", {format.block_rows, format.group_size}}});
  std::ranges::sort(targets);
  Json group{{"weights", weights}, {"targets", targets}};
  if (layout.inputs && !has_blocks) group["input_activations"] = inputs;
  return group;
}

}  // namespace

Json make_modelopt_config(const QuantizationSummary& summary) {
  Json config = modelopt_algorithms(summary);
  config.erase("has_zero_point");
  config.erase("pre_quant_scale");
  const bool is_mixed = summary.groups.size() > 1;
  for (const QuantizationSummary::Group& group : summary.groups) {
    if (!is_mixed && group.layout.pairs_rows()) continue;
    Json& groups = config["config_groups"];
    const std::string name = "group_" + std::to_string(groups.size());
    groups[name] =
        modelopt_group(group.layout, is_mixed ? group.targets : std::vector<std::string>{"Linear"});
  }
  if (summary.fp8_kv_cache) config["kv_cache_scheme"] = static_codes(fp8_grid());
  config.update({{"ignore", summary.ignore},
                 {"producer", modelopt_producer()},
                 {"quant_method", "modelopt"}});
  return config;
}

std::string make_modelopt_file(const QuantizationSummary& summary) {
  Json settings = modelopt_algorithms(summary);
  settings.update({{"kv_cache_quant_algo", summary.fp8_kv_cache ? Json("FP8") : Json()},
                   {"exclude_modules", summary.ignore}});
  return pretty({{"producer", modelopt_producer()}, {"quantization", settings}});
}

}  // namespace shardpress
