#include "plan/last_pass.h"

#include "base/private_names.h"
#include "base/remedies.h"
#include "formats/compressed_tensors/output_config.h"
#include "output/output_folder.h"
#include "plan/layer_choice.h"

namespace shardpress {
namespace {

bool only_rounds_rows(const Method& method) {
  return !method.prunes() && !method.needs_calibration() &&
         std::ranges::all_of(method.quantizations(), [](const Quantization* each) {
           return each->scales == Scales::kMinMax &&
                  (each->group_size.value_or(-1) == -1 || !each->scheme.weights.has_free_groups());
         });
}

FormatJob describe_job(const Job& job, const StoredModel& model, const Method& method, Log& log) {
  const std::optional<Quantization>& own = method.quantization;
  return {.name = job.name,
          .model = job.model,
          .source = model.checkpoint(),
          .architecture = std::bind_front(&StoredModel::architecture, &model),
          .type = model.cast().value_or(model.logical().model_type()),
          .scheme = own ? std::optional(own->scheme) : std::nullopt,
          .has_row_scales = own && own->group_size == -1,
          .has_overrides = !method.overrides.empty(),
          .only_rounds_rows = only_rounds_rows(method),
          .fp8_kv_cache = method.fp8_kv_cache,
          .log = log};
}

LazyTensor refusing_non_finite(const LazyTensor& tensor, const std::string& name) {
  return tensor.derived(tensor.dtype, tensor.shape, [=](Range range) {
    Bytes bytes = tensor.read(range);
    const std::optional<FloatType> type = float_type_of(tensor.dtype);
    if (!type || all_finite(bytes, *type)) return bytes;
    throw InputError(tensor.file, "tensor '" + name + "' holds NaN or infinity", kDamaged);
  });
}

// The source, dequantized. Reading throws at a float that is not finite.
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

Plan plan_without_shards(const Job& job, const StoredModel& model, LastPassInput input) {
  Plan plan{.method = job.method,
            .storage = input == LastPassInput::kSourceAsFloats ? Storage::kDense
                                                               : Storage::kCompressedTensors};
  Method& method = plan.method;
  method.quantizes_activations = false;
  method.type = model.cast().value_or(model.logical().model_type());
  choose_layers(job, model, *job.format, method);
  const auto by_row = [](Quantization& each) {
    if (each.scheme.weights.has_free_groups())
      each.scheme.weights.granularity = Granularity::kChannel;
  };
  if (method.quantization) by_row(*method.quantization);
  std::ranges::for_each(method.overrides, by_row);
  return plan;
}

// The tensors of the plan's shards, which will exist by the time that they are read.
ModelTensors shard_tensors(const Job& job, const Plan& plan, const ModelTensors& source) {
  Checkpoint shards = Checkpoint::in_memory(source.config, source.folder);
  for (const PlannedShard& shard : plan.all_shards()) {
    shard.for_each_tensor([&](const PlannedTensor& tensor, Index offset) {
      shards.add_stored({tensor, offset}, OutputFolder::staging(job.output) / shard.name);
    });
  }
  ModelTensors compressed = tensors_of(std::move(shards));
  // A writer may read RoPE tables while it plans, before there are any shards.
  for (auto& [name, tensor] : compressed.tensors) {
    if (name.ends_with(".inv_freq")) tensor = source.tensors.at(name);
  }
  return compressed;
}

}  // namespace

Plan plan_with_last_pass(const Job& job, const StoredModel& model,
                         const std::function<Plan()>& plan_shards, Log& log) {
  const FormatJob asked = describe_job(job, model, job.method, log);
  ExportRequest request{job.format_options,  model.cast(), job.output.filename(),
                        job.max_shard_bytes, &asked,       public_model_name(job.model)};
  const LastPassInput input = job.format->check(request);
  const bool has_shards = input == LastPassInput::kShards;
  Plan plan = has_shards ? plan_shards() : plan_without_shards(job, model, input);

  FormatJob settled = describe_job(job, model, plan.method, log);
  for (const LinearSpec* linear : model.inventory().linears()) {
    if (const Quantization* own = plan.method.quantization_of(linear->module))
      settled.layers[linear->module] = own->scheme.name;
  }
  request.job = &settled;
  ModelTensors tensors = source_tensors(model);
  if (has_shards) tensors = shard_tensors(job, plan, tensors);
  plan.exported = std::make_shared<const Exported>(job.format->write(tensors, request));
  return plan;
}

}  // namespace shardpress
