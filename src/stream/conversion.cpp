#include "stream/conversion.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "base/strings.h"
#include "formats/compressed_tensors/output_config.h"
#include "formats/layouts.h"
#include "formats/paddle/paddle.h"
#include "io/tensor_file.h"
#include "models/tensor_names.h"
#include "stream/masking.h"

namespace shardpress {
namespace {

constexpr const char* kQuantizationKey = "quantization_config";
constexpr std::string_view kDense = "hf";
constexpr std::string_view kCompressedTensors = "compressed-tensors";
constexpr const char* kDecompressFirst = "decompress it first, with --to hf";

std::vector<std::string> format_names() {
  std::vector<std::string> names{std::string(kDense), std::string(kCompressedTensors),
                                 "sparse-bitmask", "sparse-24-bitmask"};
  for (const Layout& layout : layouts()) names.emplace_back(layout.name);
  return names;
}

void check_request(const ConvertRequest& request, const LogicalCheckpoint& source) {
  check_conversion_format(request.format, "--to");
  if (request.dtype && !float_type_named(*request.dtype)) {
    throw InputError("--dtype", "'" + *request.dtype + "' is not a type of model",
                     "use float32, bfloat16 or float16");
  }
  if (!request.ignore.empty() && !bitmask_format_named(request.format)) {
    throw InputError("--ignore", "applies to the sparse formats only", "leave it out");
  }
  if (source.tensors().empty()) {
    throw InputError(request.input, "holds no tensors", kCopyModelAgain);
  }
  refuse_w4a8_codes(source.checkpoint());
  if (request.format == kDense) return;
  if (source.quantization() == nullptr) {
    if (request.format != kCompressedTensors) return;
    throw InputError(request.input, "is not quantized, and convert never quantizes",
                     "use `shardpress compress`, or --to hf");
  }
  const Fields config = source.checkpoint().config();
  const Fields owner = nests_quantization_config(config) ? config.object("text_config") : config;
  if (owner.object(kQuantizationKey).text("quant_method") != kCompressedTensors) {
    throw InputError(request.input, "is native FP8, which convert can only decompress",
                     kDecompressFirst);
  }
  if (request.dtype || !request.renames.empty()) {
    throw InputError(
        request.dtype ? "--dtype" : "--rename",
        "cannot change " + request.input + ", which stays quantized in " + request.format,
        kDecompressFirst);
  }
}

// Only matrices can be masked, and what stays quantized stays split.
LogicalTensors arrange_experts(const ConvertRequest& request, const LogicalCheckpoint& source) {
  if (request.format == kDense) return source.with_loadable_experts();
  return source.with_split_experts([&](const FusedMixture& mixture) {
    if (!bitmask_format_named(request.format)) return false;
    if (!request.modules) return tower_of(mixture.module).empty();
    const auto next = request.modules->lower_bound(mixture.module + ".");
    return next != request.modules->end() && next->starts_with(mixture.module + ".");
  });
}

std::vector<Converted> list_tensors(const ConvertRequest& request, const LogicalCheckpoint& source,
                                    Conversion& conversion) {
  constexpr auto kWhole = Converted::Content::kWhole;
  const Checkpoint& files = source.checkpoint();
  const std::optional<FloatType> cast = float_type_named(request.dtype.value_or(""));
  const bool decodes = request.format == kDense;
  std::vector<Converted> tensors;
  for (const auto& [name, tensor] : *conversion.logical) {
    if (decodes && tensor.scales_activations) {
      conversion.dropped.push_back(name);
    } else if (decodes || !tensor.quantized) {
      tensors.push_back({tensor, kWhole, &tensor});
      if (cast && float_type_of(tensor.dtype)) tensors.back().dtype = dtype_of(*cast);
    } else {
      for (const std::string& part : tensor.quantized->tensor_names(files, tensor.module())) {
        if (part != name && source.find(part) != nullptr) continue;
        tensors.push_back({files.tensor(part), kWhole, &tensor, &files.tensor(part)});
      }
    }
  }
  return tensors;
}

// A 16-bit model keeps a few tensors, such as a router's bias, in float32 on purpose.
void warn_of_narrowing(const std::vector<Converted>& tensors, const Fields& config, Log& log) {
  const auto is_narrowed = [](const Converted& tensor) {
    return tensor.stored == nullptr && tensor.logical->dtype == kF32 && tensor.dtype != kF32;
  };
  const auto first = std::ranges::find_if(tensors, is_narrowed);
  if (first == tensors.end() || declared_type(config).value_or(FloatType::kF32) == FloatType::kF32)
    return;
  log.warn(
      fmt::format("--dtype also narrows {} that this 16-bit model keeps in float32, such as {}",
                  counted(std::ranges::count_if(tensors, is_narrowed), "tensor"), first->name));
}

void rename(const std::string& rule, std::vector<Converted>& tensors) {
  const std::size_t equals = rule.find('=');
  if (equals == 0 || equals == std::string::npos) {
    throw InputError("--rename", "'" + rule + "' is not OLD=NEW",
                     "give the text to replace, an equals sign, and the new text, if any");
  }
  const std::string from = rule.substr(0, equals);
  const std::string to = rule.substr(equals + 1);
  bool used = false;
  for (Converted& tensor : tensors) {
    for (std::size_t at = 0; (at = tensor.name.find(from, at)) != std::string::npos;) {
      tensor.name.replace(at, from.size(), to);
      at += to.size();
      used = true;
    }
  }
  if (used) return;
  throw InputError("--rename", "no tensor's name contains '" + from + "'",
                   "see the names with `shardpress inspect`");
}

Json make_config(const ConvertRequest& request, const LogicalCheckpoint& source) {
  Json config = source.checkpoint().config_json();
  if (nests_quantization_config(source.checkpoint().config()))
    config[kQuantizationKey] = config["text_config"][kQuantizationKey];
  if (source.checkpoint().config().has("text_config"))
    config["text_config"].erase(kQuantizationKey);
  if (request.format == kDense || source.quantization() == nullptr) {
    config.erase(kQuantizationKey);
  } else {
    config[kQuantizationKey]["sparsity_config"] = Json::object();
  }
  if (request.dtype) declare_type(config, float_type_named(*request.dtype).value());
  return config;
}

void declare_masks(const Masking& masking, BitmaskFormat format, Json& config) {
  config[kQuantizationKey]["quant_method"] = kCompressedTensors;
  config[kQuantizationKey]["sparsity_config"] = {
      {"format", name_of(format)},
      {"sparsity_structure", format == BitmaskFormat::kTwoOfFour ? "2:4" : "unstructured"},
      {"global_sparsity", masking.sparsity},
      {"targets", masking.modules},
      {"ignore", Json::array()}};
}

void add(const Converted& tensor, std::map<std::string, Converted>& tensors) {
  const std::string& name = tensor.name;
  const std::string& origin = tensor.logical->name;
  if (name.empty() || !can_name_tensor(name)) {
    throw InputError("--rename", fmt::format("gives '{}' a name that no tensor may have", origin),
                     "choose another");
  }
  const auto [entry, added] = tensors.try_emplace(name, tensor);
  if (added) return;
  throw InputError("--rename",
                   fmt::format("'{}' and '{}' would both be named '{}'",
                               entry->second.logical->name, origin, name),
                   "rename them so that they differ");
}

}  // namespace

std::string conversion_formats() { return join(format_names(), ", "); }

void check_conversion_format(const std::string& format, const std::string& where) {
  if (std::ranges::count(format_names(), format) > 0) return;
  throw InputError(where, "'" + format + "' is not a format that can be written",
                   suggest(format, format_names()) + "use one of " + conversion_formats());
}

Conversion plan_conversion(const HostContext& context, const ConvertRequest& request,
                           const LogicalCheckpoint& source) {
  Conversion conversion;
  std::vector<Converted> tensors;
  context.cluster.together([&] {
    check_request(request, source);
    conversion.logical = std::make_shared<const LogicalTensors>(arrange_experts(request, source));
    tensors = list_tensors(request, source, conversion);
    warn_of_narrowing(tensors, source.checkpoint().config(), context.log);
    for (const std::string& rule : request.renames) rename(rule, tensors);
  });
  Json config = make_config(request, source);
  if (const std::optional<BitmaskFormat> format = bitmask_format_named(request.format)) {
    declare_masks(mask_linear_layers(context, *format, request, source, tensors), *format, config);
  }
  conversion.config = pretty(config);
  context.cluster.together([&] {
    for (const Converted& tensor : tensors) add(tensor, conversion.tensors);
  });
  return conversion;
}

}  // namespace shardpress
