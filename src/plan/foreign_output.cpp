#include "plan/foreign_output.h"

#include <fmt/core.h>

#include "base/remedies.h"
#include "formats/compressed_tensors/output_config.h"
#include "formats/paddle/paddle.h"
#include "formats/trtllm/trtllm.h"
#include "formats/trtllm/trtllm_config.h"
#include "output/output_folder.h"
#include "plan/carried_files.h"
#include "plan/layer_choice.h"

namespace shardpress {
namespace {

bool only_rounds_rows(const Method& method) {
  return !method.prunes() && !method.needs_calibration() &&
         std::ranges::all_of(method.quantizations(), [](const Quantization* each) {
           return each->group_size.value_or(-1) == -1 || !each->scheme.weights.has_free_groups();
         });
}

std::string_view scheme_of(const Job& job) {
  return job.method.quantization ? job.method.quantization->scheme.name : "";
}

PaddleType paddle_type_of(const Quantization* quantization, const Job& job) {
  if (quantization == nullptr) return PaddleType::kFloat;
  const std::string_view scheme = quantization->scheme.name;
  if (scheme == "W8A16") return PaddleType::kInt8;
  if (scheme == "W4A16") return PaddleType::kInt4;
  if (scheme == "FP8_BLOCK") return PaddleType::kFp8;
  throw InputError(
      job.name, fmt::format("Paddle's format has no place for {}", scheme),
      "use W8A16, W4A16 or FP8_BLOCK; the recipe paddle-w4a8 repacks calibrated experts");
}

LazyTensor refusing_non_finite(const LazyTensor& tensor, const std::string& name) {
  return tensor.derived(tensor.dtype, tensor.shape, [=](Range range) {
    Bytes bytes = tensor.read(range);
    const std::optional<FloatType> type = float_type_of(tensor.dtype);
    if (!type || all_finite(bytes, *type)) return bytes;
    throw InputError(tensor.file, "tensor '" + name + "' holds NaN or infinity", kDamaged);
  });
}

// As it decodes. Reading throws at a float that is not finite.
ModelTensors source_tensors(const StoredModel& model) {
  const Checkpoint& files = model.checkpoint();
  ModelTensors source{
      parse_json(make_output_config(files.config_json(), model.cast(), std::nullopt),
                 files.folder() / kConfigName, kCopyModelAgain),
      files.folder()};
  for (const auto& [name, tensor] : model.logical().tensors()) {
    if (tensor.scales_activations || tensor.form == LogicalTensor::Form::kFused) continue;
    LazyTensor lazy(tensor.dtype, tensor.shape, files.tensor(tensor.stored.front()).file,
                    [&model, own = &tensor](Range range) {
                      const std::optional<FloatType> type = float_type_of(own->dtype);
                      return type ? model.read_finite(*own, range, *type)
                                  : model.logical().read(*own, range);
                    });
    if (tensor.is_stored_as_is()) files.add_shortcut(name, lazy);
    if (lazy.turned) lazy.set_turned(refusing_non_finite(*lazy.turned, name));
    source.add(name, lazy);
  }
  return source;
}

void check_every_layer(const Job& job, const StoredModel& model, const Method& method) {
  for (const LinearSpec* linear : model.architecture().linears()) {
    if (!method.quantizes() || method.quantization_of(linear->module) != nullptr) continue;
    throw InputError(
        job.name,
        "leaves " + linear->module +
            " unquantized, and TensorRT-LLM's format takes one algorithm for all layers",
        "remove 'ignore'");
  }
}

Plan plan_direct_job(const Job& job, const StoredModel& model, Format format) {
  Plan plan{
      .method = job.method, .format = format, .side_files = side_files_of(job, model.checkpoint())};
  Method& method = plan.method;
  method.type = model.cast().value_or(model.logical().model_type());
  choose_layers(job, model, false, method);
  const auto by_row = [](Quantization& each) {
    if (each.scheme.weights.has_free_groups())
      each.scheme.weights.granularity = Granularity::kChannel;
  };
  if (method.quantization) by_row(*method.quantization);
  std::ranges::for_each(method.overrides, by_row);
  return plan;
}

Exported plan_paddle(const Job& job, const StoredModel& model, const Method& method, Log& log) {
  if (!only_rounds_rows(method)) {
    throw InputError(
        job.name, "Paddle's format holds weights that are only rounded, by row or by block",
        "keep only 'scheme' in 'quantize' and its overrides, and remove the other stages");
  }
  if (find_w4a8_codes(model.checkpoint()).empty() == job.format_options.repack_w4a8) {
    throw InputError(job.model,
                     job.format_options.repack_w4a8 ? "has no experts that are calibrated for w4a8"
                                                    : "has experts that are calibrated for w4a8",
                     "the recipe paddle-w4a8 is for such a source, and for no other");
  }
  PaddleRequest request{job.format_options, model.cast(), job.layout == "pdparams",
                        job.max_shard_bytes};
  if (request.cast == FloatType::kF32)
    throw InputError(job.name, "Paddle quantizes 16-bit models only",
                     "set 'dtype' to bfloat16 or float16");
  if (!request.cast && model.logical().model_type() == FloatType::kF32) {
    log.info("casting the model to bfloat16, since Paddle quantizes 16-bit models only");
    request.cast = FloatType::kBF16;
  }
  std::map<std::string, PaddleType> types;
  for (const LinearSpec* linear : model.inventory().linears())
    types[linear->module] = paddle_type_of(method.quantization_of(linear->module), job);
  request.type_of = [&](const std::string& module) { return types[module]; };
  return export_paddle(source_tensors(model), request);
}

Plan plan_paddle_job(const Job& job, const StoredModel& model,
                     const std::function<Plan()>& /*plan_shards*/, Log& log) {
  check_paddle_family(model.checkpoint().config());
  Plan plan = plan_direct_job(job, model, Format::kCompressedTensors);
  plan.exported = std::make_shared<const Exported>(plan_paddle(job, model, plan.method, log));
  return plan;
}

bool is_rounded_by_builder(const Job& job) {
  return (scheme_of(job) == "W8A16" || scheme_of(job) == "W4A16") && only_rounds_rows(job.method);
}

void check_trtllm_job(const Job& job, const StoredModel& model) {
  check_trtllm_source(model.checkpoint().config());
  const std::string_view scheme = scheme_of(job);
  const bool has_groups = scheme == "W4A16" && job.method.quantization.value().group_size != -1;
  const bool stores_codes = !is_rounded_by_builder(job) && !scheme.empty();
  if (!job.method.overrides.empty() ||
      (stores_codes && scheme != "FP8" && scheme != "W8A8" && !has_groups)) {
    throw InputError(job.name, "makes weights that TensorRT-LLM's format has no portable place for",
                     "use one of FP8, W8A8 and W4A16 with groups, or W8A16 or W4A16 with no other "
                     "setting, for all layers");
  }
  const Architecture& architecture = model.architecture();
  if ((stores_codes || job.method.fp8_kv_cache) &&
      (architecture.mixture() != nullptr || architecture.family == "gpt2")) {
    throw InputError(
        job.name,
        "the codes and scales of " + architecture.family + " cannot be written for TensorRT-LLM",
        "use the recipe trtllm-w8a16 or trtllm-w4a16");
  }
}

// From the plan's shards, which will then exist.
std::shared_ptr<const Exported> plan_last_pass(const Job& job, const StoredModel& model,
                                               const Plan& plan) {
  check_every_layer(job, model, plan.method);
  const ModelTensors source = source_tensors(model);
  Checkpoint shards = Checkpoint::in_memory(source.config, source.folder);
  for (const ShardGroup& group : plan.shards) {
    for (const PlannedShard& shard : group) {
      Index offset = std::ssize(shard.header());
      for (const PlannedTensor& tensor : shard.tensors) {
        shards.add_stored({tensor, offset}, OutputFolder::staging(job.output) / shard.name);
        offset += tensor.bytes();
      }
    }
  }
  ModelTensors compressed = tensors_of(std::move(shards));
  // These are read at once, before there are any shards.
  for (auto& [name, tensor] : compressed.tensors) {
    if (name.ends_with(".inv_freq")) tensor = source.tensors.at(name);
  }
  TrtQuantization quantization{.fp8_kv_cache = plan.method.fp8_kv_cache};
  if (const std::optional<Quantization>& own = plan.method.quantization) {
    quantization.algorithm = own->scheme.name == "FP8"    ? kTrtFp8
                             : own->scheme.name == "W8A8" ? kTrtSmoothQuant
                                                          : kTrtAwq;
    quantization.group_size = own->scheme.weights.group_size;
  }
  return std::make_shared<const Exported>(
      export_trtllm(std::move(compressed), job.format_options, quantization));
}

Plan plan_trtllm_job(const Job& job, const StoredModel& model,
                     const std::function<Plan()>& plan_shards, Log& log) {
  check_trtllm_job(job, model);
  if (!is_rounded_by_builder(job)) {
    Plan plan = plan_shards();
    plan.exported = plan_last_pass(job, model, plan);
    return plan;
  }
  Plan plan = plan_direct_job(job, model, Format::kDense);
  check_every_layer(job, model, plan.method);
  log.warn(
      "the weights stay floats, so the output is no smaller; trtllm-build quantizes them for its "
      "GPU");
  plan.exported = std::make_shared<const Exported>(
      export_trtllm(source_tensors(model), job.format_options, {std::string(scheme_of(job))}));
  return plan;
}

struct ForeignOutput {
  std::string_view format;
  decltype(&plan_foreign_job) plan;
  std::string_view serving_command;
};

constexpr const char* kFastDeploy = "python -m fastdeploy.entrypoints.openai.api_server --model";
constexpr std::array kOutputs{
    ForeignOutput{"trtllm", plan_trtllm_job, "trtllm-build --checkpoint_dir"},
    ForeignOutput{"paddle", plan_paddle_job, kFastDeploy},
    ForeignOutput{"pdparams", plan_paddle_job, kFastDeploy}};

const ForeignOutput& output_of(const Job& job) {
  const auto* found = std::ranges::find(kOutputs, job.layout, &ForeignOutput::format);
  if (found == kOutputs.end()) throw std::logic_error("no job can write " + job.layout);
  return *found;
}

}  // namespace

Plan plan_foreign_job(const Job& job, const StoredModel& model,
                      const std::function<Plan()>& plan_shards, Log& log) {
  return output_of(job).plan(job, model, plan_shards, log);
}

std::string_view foreign_serving_command(const Job& job) { return output_of(job).serving_command; }

}  // namespace shardpress
