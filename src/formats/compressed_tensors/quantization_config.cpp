#include "formats/compressed_tensors/quantization_config.h"

#include "base/remedies.h"
#include "formats/compressed_tensors/native_variants.h"

namespace shardpress {
namespace {

[[noreturn]] void refuse(const Fields& fields, const std::string& key, const std::string& problem) {
  throw fields.error(key, problem + ", which cannot be read", kDecompressElsewhere);
}

void require_text(const Fields& fields, const std::string& key, const std::string& value) {
  const std::string found = fields.text(key, "");
  if (found != value) refuse(fields, key, "is '" + found + "'");
}

Grid read_grid(const Fields& arguments) {
  const Index bits = arguments.count("num_bits", 8);
  const bool floating = arguments.text("type", "int") == "float";
  if (floating ? bits != 4 && bits != 8 : bits < 2 || bits > 8) {
    refuse(arguments, "num_bits", "is " + std::to_string(bits) + (floating ? " for a float" : ""));
  }
  if (floating) return bits == 4 ? fp4_grid() : fp8_grid();
  return integer_grid(static_cast<int>(bits));
}

std::string read_strategy(const Fields& arguments) {
  if (!arguments.has("group_size")) return arguments.text("strategy", "tensor");
  return arguments.text("strategy", arguments.integer("group_size") > 0 ? "group" : "channel");
}

// Older files have no `scale_dtype`, and then the strategy and the grid say it.
ScaleKind read_scale_kind(const Fields& arguments, const Grid& grid) {
  const std::string strategy = read_strategy(arguments);
  const std::string name = arguments.text("scale_dtype", "");
  ScaleKind kind = ScaleKind::kFloat;
  if (grid.floating && strategy == "tensor_group") kind = ScaleKind::kE4M3;
  if (grid.floating && strategy == "group" &&
      (grid.bits == 4 || name == scale_dtype_name(ScaleKind::kPowerOfTwo))) {
    kind = ScaleKind::kPowerOfTwo;
  }
  if (!name.empty() && name != scale_dtype_name(kind)) {
    refuse(arguments, "scale_dtype", "is '" + name + "' for these codes");
  }
  return kind;
}

void read_block(const Fields& fields, const std::string& key, WeightFormat& format) {
  const std::vector<Index> sides = fields.is_text(key) && fields.text(key) == "128x128"
                                       ? std::vector<Index>{128, 128}
                                       : fields.sizes(key);
  const auto is_odd = [](Index side) { return side < 1 || side > (Index{1} << 30); };
  if (sides.size() != 2 || std::ranges::any_of(sides, is_odd)) {
    refuse(fields, key, "is not the two sides of a block");
  }
  format.granularity = Granularity::kBlock;
  format.block_rows = sides[0];
  format.group_size = sides[1];
}

QuantizedLayout read_group(const Fields& group, const std::string& common_format) {
  const std::string format = group.text("format", common_format);
  if (!group.has("weights")) refuse(group, "weights", "is null");
  if (group.has("output_activations")) refuse(group, "output_activations", "is set");
  QuantizedLayout layout{read_weight_format(group.object("weights")), std::nullopt,
                         format.ends_with("pack-quantized")};
  const WeightFormat& weights = layout.weights;
  const bool plain = !layout.packed && weights.scales == ScaleKind::kFloat;
  const bool fp4 = weights.grid == fp4_grid();
  const Codec* codec = layout.codec();
  if (codec == nullptr || (format != codec->name && !(plain && format == "naive-quantized")) ||
      (weights.grid.floating && layout.packed != fp4) ||
      (!weights.symmetric && codec->codes != kI32) || (fp4 && weights.group_size % 8 != 0)) {
    refuse(group, "format", "is '" + format + "' for these weights");
  }
  if (group.has("input_activations")) {
    layout.inputs = read_input_format(group.object("input_activations"));
  }
  return layout;
}

QuantizedLayout read_native_fp8(const Fields& config, FloatType model_type) {
  if (config.text("fmt", "e4m3") != "e4m3") require_text(config, "fmt", "e4m3");
  if (config.text("scale_fmt", "float") != "float") require_text(config, "scale_fmt", "ue8m0");
  if (config.text("expert_dtype", "fp8") != "fp8") require_text(config, "expert_dtype", "fp4");
  const bool is_dynamic = config.text("activation_scheme", "dynamic") == "dynamic";
  if (!is_dynamic) require_text(config, "activation_scheme", "static");
  QuantizedLayout layout{.weights = {fp8_grid(), Granularity::kTensor},
                         .packed = false,
                         .dialect = Dialect::kNativeFp8,
                         .model_type = model_type};
  if (config.has("weight_block_size")) read_block(config, "weight_block_size", layout.weights);
  layout.inputs = {fp8_grid(), is_dynamic, is_dynamic ? layout.weights.group_size : 0};
  return layout;
}

}  // namespace

WeightFormat read_weight_format(const Fields& arguments) {
  WeightFormat format{read_grid(arguments), Granularity::kTensor};
  format.symmetric = arguments.flag("symmetric", true);
  format.scales = read_scale_kind(arguments, format.grid);
  const std::string strategy = read_strategy(arguments);
  if (strategy == "group" || format.scales == ScaleKind::kE4M3) {
    format.granularity = Granularity::kGroup;
    format.group_size = arguments.count("group_size");
  } else if (strategy == "channel") {
    format.granularity = Granularity::kChannel;
  } else if (strategy == "block" && format.symmetric) {
    read_block(arguments, "block_structure", format);
  } else if (strategy != "tensor" || !format.symmetric) {
    refuse(arguments, "strategy", "is '" + strategy + "'");
  }
  return format;
}

InputFormat read_input_format(const Fields& arguments) {
  const bool local = arguments.is_text("dynamic") && arguments.text("dynamic") == "local";
  InputFormat format{read_grid(arguments), local || arguments.flag("dynamic", false)};
  format.scales = read_scale_kind(arguments, format.grid);
  if (!arguments.flag("symmetric", true)) refuse(arguments, "symmetric", "is false");
  const std::string strategy = read_strategy(arguments);
  if (format.dynamic && strategy == (local ? "tensor_group" : "group")) {
    format.group_size = arguments.count("group_size");
  } else if (local || strategy != (format.dynamic ? "token" : "tensor")) {
    refuse(arguments, "strategy", "is '" + strategy + "'");
  }
  return format;
}

std::string scale_dtype_name(ScaleKind kind) {
  if (kind == ScaleKind::kFloat) return "";
  return kind == ScaleKind::kE4M3 ? "torch.float8_e4m3fn" : "torch.uint8";
}

std::optional<FloatType> declared_type(const Fields& model_config) {
  for (const Fields& config : {model_config, model_config.object("text_config")}) {
    const std::string name = config.text("dtype", config.text("torch_dtype", ""));
    if (const std::optional<FloatType> type = float_type_named(name)) return type;
  }
  return std::nullopt;
}

bool nests_quantization_config(const Fields& model_config) {
  return !model_config.has_content("quantization_config") &&
         model_config.object("text_config").has_content("quantization_config");
}

Fields quantization_fields(const Fields& model_config) {
  return (nests_quantization_config(model_config) ? model_config.object("text_config")
                                                  : model_config)
      .object("quantization_config");
}

QuantizationConfig::QuantizationConfig(const Fields& config, const std::string& file,
                                       FloatType model_type) {
  const std::string method = config.text("quant_method", "");
  if (is_modelopt_description(config)) {
    if (modelopt_.emplace(config, model_type).has_fp8_cache()) kv_cache_ = fp8_grid();
  } else if (method == "fp8") {
    targets_.push_back({ModulePattern("Linear", file), read_native_fp8(config, model_type)});
  } else if (method == "mxfp4") {
    // These are the layers that `split_mxfp4_experts` makes.
    targets_.push_back({ModulePattern(R"(re:.*\.experts\.\d+\.)", file),
                        QuantizedLayout::of(scheme_named("MXFP4A16"))});
  } else if (method == "gptq" || method == "awq") {
    gptq_ = GptqSettings::read(config, method == "awq");
  } else if (method != "gguf") {  // There each tensor's name says its type.
    read_groups(config, file);
  }
}

void QuantizationConfig::read_groups(const Fields& config, const std::string& file) {
  require_text(config, "quant_method", "compressed-tensors");
  require_text(config, "quantization_status", "compressed");
  if (config.has_content("transform_config")) refuse(config, "transform_config", "is set");

  const Fields groups = config.object("config_groups");
  for (const std::string& name : groups.keys()) {
    const Fields group = groups.object(name);
    if (!group.has("weights") && !group.has("input_activations") &&
        !group.has("output_activations")) {
      continue;
    }
    const QuantizedLayout layout = read_group(group, config.text("format", ""));
    for (const std::string& target : group.texts("targets")) {
      targets_.push_back({ModulePattern(target, file), layout});
    }
  }
  for (const std::string& entry : config.texts("ignore")) ignore_.emplace_back(entry, file);
  if (config.has("kv_cache_scheme")) {
    const InputFormat format = read_input_format(config.object("kv_cache_scheme"));
    if (format.dynamic) refuse(config, "kv_cache_scheme", "is dynamic");
    kv_cache_ = format.grid;
  }
}

const QuantizedLayout* QuantizationConfig::layout_of(const std::string& module) const {
  if (modelopt_) return modelopt_->layout_of(module);
  if (std::ranges::any_of(ignore_, [&](const auto& entry) { return entry.matches(module); })) {
    return nullptr;
  }
  const Target* best = nullptr;
  for (const Target& target : targets_) {
    if (!target.pattern.matches(module)) continue;
    if (best == nullptr || target.pattern.outranks(best->pattern)) best = &target;
  }
  return best == nullptr ? nullptr : &best->layout;
}

std::optional<QuantizedLayout> QuantizationConfig::stored_layout(const Checkpoint& source,
                                                                 const std::string& module) const {
  if (modelopt_) return modelopt_->stored_layout(source, module);
  const QuantizedLayout* declared = layout_of(module);
  if (declared == nullptr) return std::nullopt;
  if (declared->is_native_fp8()) return native_variant(*declared, source, module);
  return declared->is_stored(source, module) ? std::optional(*declared) : std::nullopt;
}

}  // namespace shardpress
