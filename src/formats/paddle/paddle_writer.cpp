#include <fmt/format.h>

#include <array>

#include "formats/compressed_tensors/output_config.h"
#include "formats/paddle/paddle.h"
#include "io/pdparams_file.h"
#include "models/tensor_names.h"
#include "tensors/shard_plan.h"

namespace shardpress {
namespace {

using enum PaddleType;

struct TypeNames {
  const char* script;
  const char* later;
  const char* weights;
};
constexpr std::array<TypeNames, 5> kTypeNames{{{"", "", nullptr},
                                               {"weight_only_int8", "wint8", "int8"},
                                               {"weight_only_int4", "wint4", "int4"},
                                               {"fp8", "block_wise_fp8", "float8_e4m3fn"},
                                               {"w4a8", "w4a8", "int4"}}};

const TypeNames& names_of(PaddleType type) { return kTypeNames.at(static_cast<std::size_t>(type)); }

PaddleType paddle_type_of(std::string_view scheme, const FormatJob& job) {
  if (scheme == "W8A16") return kInt8;
  if (scheme == "W4A16") return kInt4;
  if (scheme == "FP8_BLOCK") return kFp8;
  throw InputError(
      job.name, fmt::format("Paddle's format has no place for {}", scheme),
      "use W8A16, W4A16 or FP8_BLOCK; the recipe paddle-w4a8 repacks calibrated experts");
}

struct Fusion {
  std::string_view fused;
  std::vector<std::string_view> layers;
};

std::string with_last_replaced(std::string name, std::string_view layer, std::string_view by) {
  return name.replace(name.rfind(layer), layer.size(), by);
}

bool is_router(const std::string& name) {
  return name.ends_with("mlp.gate.weight") || name.ends_with("e_score_correction_bias");
}

class PaddleWriter {
 public:
  PaddleWriter(const ModelTensors& model, const ExportRequest& request)
      : model_(model),
        request_(request),
        options_(request.options),
        type_(request.cast.value_or(model.type())) {
    if (options_.repack_w4a8) {
      constexpr const char* kRemedy = "put the two files of the calibration beside the weights";
      input_ranges_ = read_json_object(model.folder / "act_scales.json", kRemedy);
      weight_ranges_ = read_json_object(model.folder / "weight_scales.json", kRemedy);
    }
    for (const auto& [name, tensor] : model.tensors) fuse_and_add(name, tensor);
  }

  [[nodiscard]] Exported finish(bool as_pdparams) const {
    Exported exported{.config = pretty(config())};
    const auto odd_one = std::ranges::find_if(float_layers_, [&](const std::string& module) {
      return (experts_of(module).empty() ? dense_ : experts_) != kFloat;
    });
    if (odd_one != float_layers_.end()) {
      const std::string problem = "layers such as " + *odd_one +
                                  " stay floats, which the config has no way to tell FastDeploy";
      if (options_.later_names) {
        throw InputError(model_.folder, problem,
                         "ignore all experts, all other layers or none; or, for the old script's "
                         "loader, use --set format_options.names=early");
      }
      exported.warnings.push_back(problem);
    }
    if (as_pdparams) {
      exported.files.push_back(
          {kPdparamsName, Container::kPdparams, {tensors_.begin(), tensors_.end()}});
      return exported;
    }
    ShardGroup shards = plan_shards({planned_}, request_.max_shard_bytes).front();
    if (shards.size() == 1) shards.front().name = kSingleFileName;
    for (const PlannedShard& shard : shards) {
      ExportedFile& file =
          exported.files.emplace_back(ExportedFile{.name = shard.name, .framework = "np"});
      for (const PlannedTensor& each : shard.tensors)
        file.tensors.emplace_back(each.name, retyped(tensors_.at(each.name), each.dtype));
    }
    exported.texts[kIndexName] = make_index({shards});
    return exported;
  }

 private:
  [[nodiscard]] LazyTensor as_cast(const std::string& name, const LazyTensor& tensor) const {
    return request_.cast && float_type_of(tensor.dtype) && !is_router(name)
               ? cast(tensor, *request_.cast, name)
               : tensor;
  }

  [[nodiscard]] PaddleType type_of(const std::string& tensor) const {
    if (request_.job == nullptr) return kFloat;
    const auto found = request_.job->layers.find(tensor.substr(0, tensor.rfind('.')));
    return found == request_.job->layers.end() ? kFloat
                                               : paddle_type_of(found->second, *request_.job);
  }

  void fuse_and_add(const std::string& name, const LazyTensor& tensor) {
    static const std::array<Fusion, 2> kFusions{
        {{".qkv_proj.", {".q_proj.", ".k_proj.", ".v_proj."}},
         {".up_gate_proj.", {".gate_proj.", ".up_proj."}}}};
    for (const auto& [fused, layers] : kFusions) {
      const auto own = std::ranges::find_if(
          layers, [&](std::string_view layer) { return name.find(layer) != name.npos; });
      if (own == layers.end()) continue;
      std::vector<LazyTensor> parts;
      for (const std::string_view layer : layers) {
        const std::string sibling = with_last_replaced(name, *own, layer);
        const auto found = model_.tensors.find(sibling);
        parts.push_back(as_cast(
            sibling, model_.at(sibling, found == model_.tensors.end() ? tensor.shape
                                                                      : found->second.shape)));
      }
      if (own != layers.begin()) return;
      const LazyTensor whole = stack_rows(parts);
      // The early loader regroups float weights itself.
      const bool regroups = options_.interleaved_gate && layers.size() == 2 &&
                            whole.rows() % 2 == 0 &&
                            (options_.later_names || type_of(name) != kFloat);
      return add(with_last_replaced(name, *own, fused), name,
                 regroups ? even_rows_first(whole, whole.rows()) : whole);
    }
    add(name, name, as_cast(name, tensor));
  }

  void add(const std::string& fused_name, const std::string& source, const LazyTensor& tensor) {
    const std::string name =
        fused_name.starts_with(kHuggingFaceRoot)
            ? std::string(kPaddleRoot) + fused_name.substr(kHuggingFaceRoot.size())
            : fused_name;
    if (!pdparams_holds(tensor.dtype)) {
      throw InputError(
          tensor.file,
          fmt::format("tensor '{}' has type {}, which NumPy lacks", source, tensor.dtype.name),
          "use the model's dense original");
    }
    if (!is_paddle_linear(name, tensor.shape)) return put(name, name, tensor);
    const std::string module = name.substr(0, name.rfind('.'));
    if (tensor.dtype == kI8 && options_.repack_w4a8) return add_w4a8(module, tensor);
    const PaddleType type = type_of(source);
    if (type == kFloat) {
      if (module.ends_with("_proj") && module.find("mtp") == std::string::npos)
        float_layers_.push_back(module);
      return put(name, name, transposed(tensor));
    }

    note_type(module, type, tensor.shape[0], tensor.shape[1]);
    const auto [codes, scales] = quantize_for_paddle(cast(tensor, type_, source), type, source);
    const bool turns = options_.later_names && type == kFp8;
    put((options_.later_names ? module : name) + ".quant_weight", name,
        turns ? transposed(codes) : codes);
    put(options_.later_names ? module + ".weight_scale" : name + ".quant_scale", name,
        turns ? transposed(scales) : scales);
  }

  void add_w4a8(const std::string& module, const LazyTensor& codes) {
    const Index rows = codes.shape[1];
    note_type(module, kW4A8, rows, 2 * codes.shape[0]);
    const Fields inputs(input_ranges_, model_.folder / "act_scales.json");
    const Fields weights(weight_ranges_, model_.folder / "weight_scales.json");
    const auto reciprocal = static_cast<float>(1 / inputs.positive(module + ".activation_quanter"));
    const std::string key = module + ".weight_quanter";
    const Json& ranges = weights.has(key) ? weight_ranges_.at(key) : input_ranges_;
    if (!ranges.is_array() || std::ssize(ranges) != rows ||
        !std::all_of(ranges.begin(), ranges.end(), std::mem_fn(&Json::is_number)))
      throw weights.error(key, fmt::format("is not a list of {} numbers", rows),
                          "use the file of this model's calibration");

    const std::string name = module + ".weight";
    const LazyTensor packed = repack_w4a8(codes);
    if (!options_.later_names) {
      put(name, name, packed);
      return put(name + ".quant_weight", name, packed);
    }
    constexpr float kFullScale = 127 * 7 * 16;
    std::vector<float> scales;
    for (const Json& range : ranges)
      scales.push_back(static_cast<float>(range.get<double>()) / kFullScale / reciprocal);
    put(module + ".quant_weight", name, packed);
    put(module + ".weight_scale", name, holding(kF32, {rows}, narrow(scales, FloatType::kF32)));
    put(module + ".activation_scale", name,
        holding(kF32, {1}, narrow(std::array{reciprocal}, FloatType::kF32)));
  }

  void note_type(const std::string& module, PaddleType type, Index rows, Index columns) {
    if (type != kFp8 && (rows % kPaddleRowStep != 0 || columns % kPaddleColumnStep != 0)) {
      throw InputError(
          model_.folder,
          fmt::format(
              "{} has {} inputs and {} outputs, and Paddle's integers need multiples of {} and {}",
              module, columns, rows, kPaddleColumnStep, kPaddleRowStep),
          "choose FP8_BLOCK, or add the layer to 'ignore'");
    }
    PaddleType& known = experts_of(module).empty() ? dense_ : experts_;
    if (known != kFloat && known != type) {
      throw InputError(model_.folder,
                       fmt::format("{} would be {}, and another layer of its kind {}", module,
                                   names_of(type).script, names_of(known).script),
                       "FastDeploy takes one type for the experts and one for the rest, so keep "
                       "one override, for all experts");
    }
    known = type;
  }

  void put(const std::string& name, const std::string& whole, const LazyTensor& tensor) {
    if (!tensors_.try_emplace(name, tensor).second)
      throw InputError(tensor.file, "has two tensors that would be named '" + name + "'",
                       "keep only one of the two");
    planned_.push_back(
        {{name, tensor.dtype == kBF16 ? dtype_named("U16").value() : tensor.dtype, tensor.shape},
         Origin::kCopied,
         whole});
  }

  [[nodiscard]] Json config() const {
    Json config = model_.config;
    if (request_.cast) declare_type(config, type_);
    if (dense_ == kFloat && experts_ == kFloat) return config;
    const std::string floats(torch_name(type_));
    config.update({{"weight_dtype", dense_ == kFloat ? floats : names_of(dense_).weights},
                   {"act_dtype", floats},
                   {"cachekv_dtype", floats},
                   {"quant_type", names_of(dense_).script},
                   {"moe_quant_type", names_of(experts_).script},
                   {"use_ep", options_.use_ep},
                   {"is_mtp", options_.is_mtp},
                   {kWeightOrderKey, kWeightOrder}});
    if (!options_.later_names) return config;
    Json& quantization = config["quantization_config"] = {{"quantization", names_of(dense_).later},
                                                          {"is_quantized", true}};
    if (experts_ != kFloat && experts_ != dense_) {
      quantization.update(
          {{"quantization", "mix_quant"},
           {"dense_quant_type", dense_ == kFloat ? Json() : Json(names_of(dense_).later)},
           {"moe_quant_type", names_of(experts_).later},
           {"kv_cache_quant_type", nullptr},
           {"is_permuted", true}});
    }
    if (experts_ == kW4A8) config["is_permuted"] = true;
    return config;
  }

  const ModelTensors& model_;
  const ExportRequest& request_;
  const FormatOptions& options_;
  FloatType type_;
  Json input_ranges_;
  Json weight_ranges_;
  TensorMap tensors_;
  std::vector<PlannedTensor> planned_;
  std::vector<std::string> float_layers_;
  PaddleType dense_ = kFloat;
  PaddleType experts_ = kFloat;
};

void check_regrouping(const Path& source, const ExportRequest& request) {
  if (request.options.repack_w4a8 || has_paddle_ranks(source)) {
    throw InputError(source, "is cut for ranks or calibrated for w4a8, and cannot be regrouped",
                     "leave the option 'interleaved_gate' out, or give the whole float checkpoint");
  }
  if (request.job == nullptr && !request.options.later_names) {
    throw InputError("--option interleaved_gate",
                     "changes no float weights under the early names, whose loader regroups those",
                     "leave out either it or --option names=early");
  }
}

void check_paddle_family(const Fields& config) {
  const std::string family = config.text("model_type", "");
  if (family != "ernie4_5" && family != "ernie4_5_moe") {
    throw config.error("model_type",
                       "is '" + family + "', and Paddle's layout is known for ERNIE 4.5 only",
                       "choose another format");
  }
}

Exported export_for_paddle(ModelTensors model, ExportRequest request, bool as_pdparams) {
  if (request.job == nullptr && request.options.repack_w4a8)
    throw InputError("--option repack_w4a8", "is for compress", "use the recipe paddle-w4a8");
  if (request.job != nullptr && request.job->type == FloatType::kF32) {
    request.job->log.info(
        "casting the model to bfloat16, since Paddle quantizes 16-bit models only");
    request.cast = FloatType::kBF16;
  }
  check_paddle_family(model.fields());
  if (request.options.interleaved_gate) check_regrouping(model.folder, request);
  model.unfuse_experts();
  return PaddleWriter(model, request).finish(as_pdparams);
}

}  // namespace

LastPassInput check_paddle_job(const ExportRequest& request) {
  const FormatJob& job = *request.job;
  check_paddle_family(job.source.config());
  if (!job.only_rounds_rows) {
    throw InputError(
        job.name, "Paddle's format holds weights that are only rounded, by row or by block",
        "keep only 'scheme' in 'quantize' and its overrides, and remove the other stages");
  }
  if (find_w4a8_codes(job.source).empty() == request.options.repack_w4a8) {
    throw InputError(job.model,
                     request.options.repack_w4a8 ? "has no experts that are calibrated for w4a8"
                                                 : "has experts that are calibrated for w4a8",
                     "the recipe paddle-w4a8 is for such a source, and for no other");
  }
  if (request.cast == FloatType::kF32)
    throw InputError(job.name, "Paddle quantizes 16-bit models only",
                     "set 'dtype' to bfloat16 or float16");
  return LastPassInput::kSourceToQuantize;
}

Exported export_paddle(const ModelTensors& model, const ExportRequest& request) {
  return export_for_paddle(model, request, false);
}

Exported export_pdparams(const ModelTensors& model, const ExportRequest& request) {
  return export_for_paddle(model, request, true);
}

}  // namespace shardpress
