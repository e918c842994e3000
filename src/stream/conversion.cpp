#include "stream/conversion.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "base/strings.h"
#include "formats/compressed_tensors/output_config.h"
#include "formats/paddle/paddle.h"
#include "formats/released/description.h"
#include "io/tensor_file.h"
#include "models/tensor_names.h"
#include "stream/masking.h"

namespace shardpress {
namespace {

constexpr const char* kQuantizationKey = "quantization_config";
constexpr std::string_view kCompressedTensors = "compressed-tensors";
constexpr const char* kDecompressFirst = "decompress it first, with --to hf";

// A last pass, too, starts from dense tensors.
bool dequantizes(const OutputFormat& format) {
  return format.storage == Storage::kDense || format.has_last_pass();
}

void check_request(const ConvertRequest& request, const OutputFormat& format,
                   const LogicalCheckpoint& source) {
  if (request.dtype && !float_type_named(*request.dtype)) {
    throw InputError("--dtype", "'" + *request.dtype + "' is not a type of model",
                     "use float32, bfloat16 or float16");
  }
  if (!request.ignore.empty() && !format.bitmask) {
    throw InputError("--ignore", "applies to the sparse formats only", "leave it out");
  }
  if (source.tensors().empty()) {
    throw InputError(request.input, "holds no tensors", kCopyModelAgain);
  }
  refuse_w4a8_codes(source.checkpoint());
  if (dequantizes(format)) return;
  if (source.quantization() == nullptr) {
    if (format.bitmask) return;
    throw InputError(request.input, "is not quantized, and convert never quantizes",
                     "use `shardpress compress`, or --to hf");
  }
  const std::string method =
      quantization_fields(source.checkpoint().config()).text("quant_method", "modelopt");
  if (method != kCompressedTensors || source.checkpoint().is_rearranged()) {
    const std::string kind = method == "fp8"                ? "native FP8"
                             : method == kCompressedTensors ? "in Mistral's own format"
                                                            : "in the format '" + method + "'";
    throw InputError(
        request.input, "is " + kind + ", which convert can only decompress",
        fmt::format("{}, or keep its codes with `shardpress compress` and its own scheme",
                    kDecompressFirst));
  }
  if (request.dtype || !request.renames.empty()) {
    throw InputError(
        request.dtype ? "--dtype" : "--rename",
        "cannot change " + request.input + ", which stays quantized in " + request.format,
        kDecompressFirst);
  }
}

// Only matrices can be masked, and what stays quantized stays split.
LogicalTensors arrange_experts(const ConvertRequest& request, const OutputFormat& format,
                               const LogicalCheckpoint& source) {
  if (dequantizes(format)) return source.with_loadable_experts();
  return source.with_split_experts([&](const FusedMixture& mixture) {
    if (!format.bitmask) return false;
    if (!request.modules) return tower_of(mixture.module).empty();
    const auto next = request.modules->lower_bound(mixture.module + ".");
    return next != request.modules->end() && next->starts_with(mixture.module + ".");
  });
}

LazyTensor dequantized(const LogicalCheckpoint& source, const LogicalTensor& tensor, DType dtype) {
  const Path& file = source.checkpoint().tensor(tensor.stored.front()).file;
  LazyTensor data(dtype, tensor.shape, file, [&source, &tensor, &file, dtype](Range elements) {
    if (dtype == tensor.dtype && !tensor.quantized) return source.read(tensor, elements);
    const std::vector<float> values = source.read_floats(tensor, elements);
    if (tensor.quantized && first_non_finite(values))
      throw InputError(file, "'" + tensor.name + "' decodes to NaN or infinity", kDamaged);
    return narrow_checked(values, float_type_of(dtype).value(), file, tensor.name);
  });
  data.step = piece_step(tensor.shape);
  return data;
}

LazyTensor as_stored(const Checkpoint& files, const SourceTensor& tensor) {
  return {tensor.dtype, tensor.shape, tensor.file, [&files, &tensor](Range elements) {
            return files.read(tensor, elements.scaled(tensor.dtype.bits / 8));
          }};
}

std::vector<Converted> list_tensors(bool decodes, std::optional<FloatType> cast,
                                    const LogicalCheckpoint& source, Conversion& conversion) {
  const Checkpoint& files = source.checkpoint();
  std::vector<Converted> tensors;
  for (const auto& [name, tensor] : *conversion.logical) {
    if (decodes && tensor.scales_activations) {
      conversion.dropped.push_back(name);
    } else if (decodes || !tensor.quantized) {
      const DType dtype = cast && float_type_of(tensor.dtype) ? dtype_of(*cast) : tensor.dtype;
      tensors.push_back({name, dequantized(source, tensor, dtype), &tensor});
    } else {
      for (const std::string& part : tensor.quantized->tensor_names(files, tensor.module())) {
        if (part != name && source.find(part) != nullptr) continue;
        tensors.push_back({part, as_stored(files, files.tensor(part)), &tensor});
      }
    }
  }
  return tensors;
}

// A 16-bit model keeps a few tensors, such as a router's bias, in float32 on purpose.
void warn_of_narrowing(const std::vector<Converted>& tensors, const Fields& config, Log& log) {
  const auto is_narrowed = [](const Converted& tensor) {
    return tensor.logical->dtype == kF32 && tensor.data.dtype != kF32;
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

Json make_config(bool decodes, std::optional<FloatType> cast, const LogicalCheckpoint& source) {
  const Json& stored = source.checkpoint().config_json();
  Json config = stored;
  erase_descriptions(config);
  if (!decodes && source.quantization() != nullptr) {
    const bool is_nested = nests_quantization_config(source.checkpoint().config());
    config[kQuantizationKey] = (is_nested ? stored.at("text_config") : stored).at(kQuantizationKey);
    config[kQuantizationKey]["sparsity_config"] = Json::object();
  }
  if (cast) declare_type(config, *cast);
  return config;
}

void add(Converted&& tensor, std::map<std::string, Converted>& tensors) {
  const std::string name = tensor.name;
  const std::string& origin = tensor.logical->name;
  if (name.empty() || !can_name_tensor(name)) {
    throw InputError("--rename", fmt::format("gives '{}' a name that no tensor may have", origin),
                     "choose another");
  }
  const auto [entry, added] = tensors.try_emplace(name, std::move(tensor));
  if (added) return;
  throw InputError("--rename",
                   fmt::format("'{}' and '{}' would both be named '{}'",
                               entry->second.logical->name, origin, name),
                   "rename them so that they differ");
}

}  // namespace

ExportedFile Conversion::take_file(const PlannedShard& shard) {
  ExportedFile file{.name = shard.name, .framework = "pt"};
  for (const PlannedTensor& each : shard.tensors)
    file.tensors.emplace_back(each.name, std::move(tensors.extract(each.name).mapped().data));
  return file;
}

Exported Conversion::take_shards(Index max_bytes) {
  std::vector<PlannedTensor> planned;
  planned.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) planned.push_back(tensor.planned());
  ShardGroup shards = plan_shards({planned}, max_bytes).front();
  Exported exported{.config = config};
  if (shards.size() == 1) shards.front().name = kSingleFileName;
  if (shards.size() > 1) exported.texts[kIndexName] = make_index({shards});
  for (const PlannedShard& shard : shards) exported.files.push_back(take_file(shard));
  return exported;
}

Conversion plan_conversion(const HostContext& context, const ConvertRequest& request,
                           const LogicalCheckpoint& source) {
  const OutputFormat& format = *find_format(request.format);
  const std::optional<FloatType> cast =
      format.casts ? std::nullopt : float_type_named(request.dtype.value_or(""));
  Conversion conversion;
  std::vector<Converted> tensors;
  context.cluster.together([&] {
    check_request(request, format, source);
    conversion.logical =
        std::make_shared<const LogicalTensors>(arrange_experts(request, format, source));
    tensors = list_tensors(dequantizes(format), cast, source, conversion);
    if (cast) warn_of_narrowing(tensors, source.checkpoint().config(), context.log);
    for (const std::string& rule : request.renames) rename(rule, tensors);
  });
  Json config = make_config(dequantizes(format), cast, source);
  if (const std::optional<BitmaskFormat> mask = format.bitmask) {
    const Json sparsity = mask_linear_layers(context, *mask, request, source, tensors);
    config[kQuantizationKey]["quant_method"] = kCompressedTensors;
    config[kQuantizationKey]["sparsity_config"] = sparsity;
  }
  conversion.config = pretty(config);
  context.cluster.together([&] {
    for (Converted& tensor : tensors) add(std::move(tensor), conversion.tensors);
  });
  return conversion;
}

}  // namespace shardpress
