#include "plan/resolve.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/strings.h"
#include "device/kernels/scale_search.h"
#include "engine/engine.h"
#include "models/tensor_names.h"
#include "models/tensor_parallel.h"
#include "plan/gguf_types.h"
#include "plan/layer_choice.h"
#include "plan/modelopt_check.h"
#include "plan/passed_layers.h"

namespace shardpress {
namespace {

constexpr Index kSmallestAutomaticGroup = 16;

// Why groups of this size do not fit, if they do not.
std::optional<std::string> group_misfit(Index size, const std::vector<Target>& targets) {
  for (const auto& [linear, row_slices, slices] : targets) {
    if (linear->columns / slices % size == 0) continue;
    return fmt::format("groups of {} do not divide the {} columns of {}{}", size,
                       linear->columns / slices, linear->module,
                       slices > 1 ? fmt::format(" on each of {} serving devices", slices) : "");
  }
  return std::nullopt;
}

// Throws `InputError`, with a setting that works, if no group size that the job allows divides
// every target's columns.
void choose_group_size(const Job& job, const std::vector<Target>& targets,
                       Quantization& quantization, Log& log) {
  WeightFormat& format = quantization.scheme.weights;
  if (format.granularity != Granularity::kGroup || format.blocks != nullptr) return;
  if (!format.has_free_groups()) {
    const std::optional<std::string> problem = group_misfit(format.group_size, targets);
    if (!problem) return;
    throw InputError(job.name,
                     fmt::format("{}, and {} has no others", *problem, quantization.scheme.name),
                     "add the module to 'ignore', or give it FP8_DYNAMIC in 'overrides'");
  }
  if (quantization.group_size == -1) {
    format.granularity = Granularity::kChannel;
    return;
  }
  Index fitting = format.group_size;
  while (fitting >= kSmallestAutomaticGroup && group_misfit(fitting, targets)) fitting /= 2;
  const bool any_fits = fitting >= kSmallestAutomaticGroup;

  format.group_size = quantization.group_size.value_or(format.group_size);
  const std::optional<std::string> problem = group_misfit(format.group_size, targets);
  if (!problem) return;
  if (quantization.group_size || !any_fits) {
    const std::string setting = quantization.is_override ? "set the override's quantize.group_size="
                                                         : "use --set quantize.group_size=";
    throw InputError(job.name, *problem,
                     setting + (any_fits ? std::to_string(fitting) : "-1, for one scale per row"));
  }
  log.info(fmt::format("{}; using groups of {}", *problem, fitting));
  format.group_size = fitting;
}

bool suits_native_fp8(const Method& method) {
  const auto has_blocks = [](const Quantization* each) { return each->scheme.name == "FP8_BLOCK"; };
  return method.quantizes() && std::ranges::all_of(method.quantizations(), has_blocks) &&
         !method.fp8_kv_cache;
}

void check_native_fp8(const Job& job) {
  if (suits_native_fp8(job.method)) return;
  throw InputError(job.name, "format 'fp8' holds FP8_BLOCK, and no other scheme or KV-cache scales",
                   "use --set quantize.scheme=FP8_BLOCK alone, or remove 'format'");
}

// transformers decodes blocks in experts only from native FP8.
Storage automatic_storage(const Job& job, const Inventory& model) {
  const bool has_experts = std::ranges::any_of(model.sets, [](const FusedSet& set) {
    return !experts_of(set.layers.front().module).empty();
  });
  const bool is_native = engine_named(job.engine) == Engine::kTransformers && has_experts &&
                         model.sets.back().role == Role::kBody && suits_native_fp8(job.method) &&
                         !job.format->bitmask && !job.format->has_last_pass();
  return is_native ? Storage::kNativeFp8 : Storage::kCompressedTensors;
}

Storage choose_storage(const Job& job, const Inventory& model, Log& log) {
  const Method& method = job.method;
  if (job.format->storage == Storage::kNativeFp8) check_native_fp8(job);
  if (!method.quantizes() && !method.fp8_kv_cache) {
    if (job.format->storage == Storage::kCompressedTensors ||
        job.format->storage == Storage::kModelOpt) {
      log.warn("a model that is only pruned is stored dense, since loaders read no sparse format");
    }
    return Storage::kDense;
  }
  const bool conv1d = model.has_conv1d();
  if (!conv1d && job.format->storage != Storage::kDense) {
    return job.format->storage == Storage::kAuto ? automatic_storage(job, model)
                                                 : job.format->storage;
  }

  const std::string reason =
      conv1d ? "transformers cannot load quantized Conv1D layers, so this model's output is dense"
             : "format 'hf' is dense";
  if (job.format->storage != Storage::kAuto && job.format->storage != Storage::kDense) {
    throw InputError(
        job.name, reason,
        job.engine == "trtllm" ? "set 'format' to 'hf'" : "remove 'format', or set it to 'hf'");
  }
  if (method.fp8_kv_cache) {
    throw InputError(job.name, reason + " and has no place for KV-cache scales",
                     "remove 'kv_cache'");
  }
  const bool has_inputs = std::ranges::any_of(method.quantizations(), [](const Quantization* each) {
    return each->scheme.inputs.has_value();
  });
  log.warn(reason + ": weights are quantized and decoded again, which makes them no smaller" +
           (has_inputs ? ", and activations stay unquantized" : ""));
  return Storage::kDense;
}

// A loader casts scales to the type that the config declares, so codes are chosen against that.
FloatType choose_type(const StoredModel& model, bool stores_scales) {
  if (stores_scales) return model.cast().value_or(model.logical().model_type());
  return model.weight_type(model.inventory().sets.front().layers.front());
}

// Serving splits attention by head and the MLP by width.
void check_serving_degree(const Job& job, const Inventory& model) {
  ParallelDegrees degrees(model.heads, model.kv_heads);
  for (const FusedSet& set : model.sets) {
    const LinearSpec& linear = set.layers.front();
    if (!set.on_request && split_of(linear.module) == Split::kColumns)
      degrees.split(linear.columns);
  }
  if (degrees.allow(job.serve_tp)) return;
  throw InputError(job.name,
                   fmt::format("'serve_tp' is {}, which does not split the model's {} heads, {} "
                               "key-value heads and MLP width evenly",
                               job.serve_tp, model.heads, model.kv_heads),
                   fmt::format("choose one of {}", fmt::join(degrees.all(), ", ")));
}

void check_pattern(const Job& job, const Inventory& model, const Method& method) {
  for (const LinearSpec* linear : model.linears()) {
    const Pruning* pruning = method.pruning_of(linear->module);
    if (pruning == nullptr || !pruning->pattern) continue;
    const SparsityPattern pattern = *pruning->pattern;
    if (linear->columns % pattern.period == 0) continue;
    throw InputError(job.name,
                     fmt::format("pattern {}:{} does not divide the {} columns of {}", pattern.kept,
                                 pattern.period, linear->columns, linear->module),
                     "choose another pattern, or add the module to 'ignore'");
  }
}

void check_scale_search(const Job& job, const Quantization& quantization) {
  const WeightFormat& format = quantization.scheme.weights;
  if (quantization.scales == Scales::kMinMax) return;
  if (format.granularity == Granularity::kTensor || format.granularity == Granularity::kBlock) {
    throw InputError(job.name,
                     fmt::format("scales are searched row by row, and {} shares them between rows",
                                 quantization.scheme.name),
                     "set 'scales' to minmax for this scheme, or choose FP8_DYNAMIC");
  }
  if (quantization.weighs_scales() || (format.granularity == Granularity::kGroup &&
                                       format.group_size <= SearchGptqScales::kLargestGroup)) {
    return;
  }
  throw InputError(
      job.name,
      fmt::format("scales 'hessian' needs groups of at most {}, and {} has {}",
                  SearchGptqScales::kLargestGroup, quantization.scheme.name, format.describe()),
      "set 'scales' to importance for this scheme");
}

void settle(Quantization& quantization, const Job& job, const Inventory& model,
            const Method& method, Log& log) {
  std::vector<Target> targets;
  for (const LinearSpec* linear : model.linears()) {
    if (method.quantization_of(linear->module) != &quantization) continue;
    targets.push_back(served_as(*linear, job.serve_tp, model.kv_heads));
  }
  choose_group_size(job, targets, quantization, log);
  check_scale_search(job, quantization);
}

void check_embedding_scheme(const Job& job, const Inventory& model, const Method& method) {
  for (const FusedSet& set : model.sets) {
    const std::string& module = set.layers.front().module;
    const Quantization* own = method.quantization_of(module);
    if (set.role != Role::kEmbedding || own == nullptr || suits_embedding(own->scheme)) continue;
    throw InputError(job.name, fmt::format("an embedding cannot be stored in {}", own->scheme.name),
                     fmt::format("give {} an override with W8A16 or W4A16", module));
  }
}

// Plain rounding has nothing to fit, so its static scales stay those of the plain activations.
bool fits_to_served_activations(const Method& method) {
  const auto has_inputs = [](const Quantization* each) { return each->scheme.inputs.has_value(); };
  return method.inputs == Inputs::kCompressed &&
         (method.needs().hessian || method.needs().held_out) &&
         (method.fp8_kv_cache || std::ranges::any_of(method.quantizations(), has_inputs));
}

}  // namespace

bool suits_embedding(const Scheme& scheme) {
  const WeightFormat& format = scheme.weights;
  if (format.blocks != nullptr) return true;
  return !scheme.inputs && !format.grid.floating && format.symmetric && 32 % format.grid.bits == 0;
}

Target served_as(const LinearSpec& linear, Index devices, Index kv_heads) {
  const Split split = split_of(linear.module);
  if (split == Split::kColumns) return {&linear, 1, devices};
  if (split == Split::kRows) return {&linear, devices, 1};
  // With more devices than key-value heads, those are repeated.
  return {&linear, split == Split::kKeyValueHeads ? std::min(devices, kv_heads) : 1, 1};
}

void warn_or_refuse(const Job& job, const std::string& problem, const std::string& remedy,
                    Log& log) {
  if (job.method.strict) throw InputError(job.name, problem + ", and the job is strict", remedy);
  log.warn(problem + "; " + remedy);
}

Plan resolve(const Job& job, const StoredModel& model, Log& log) {
  if (model.source().logical().quantization() != nullptr ||
      model.source().checkpoint().config().has("quantization_config")) {
    log.info("the source is quantized or masked, so its weights are decoded as they are read");
  }
  const Inventory& layers = model.inventory();
  Plan plan{job.method, choose_storage(job, layers, log)};
  Method& method = plan.method;
  const bool is_dense = plan.storage == Storage::kDense;
  choose_layers(job, model, is_dense ? *find_format("hf") : *job.format, method);
  method.type = choose_type(model, !is_dense);
  if (plan.storage == Storage::kBlocks) choose_gguf_types(job, model, method, log);
  check_serving_degree(job, layers);
  check_pattern(job, layers, method);
  if (method.quantization) settle(*method.quantization, job, layers, method, log);
  for (Quantization& each : method.overrides) settle(each, job, layers, method, log);
  if (plan.storage == Storage::kModelOpt) check_modelopt_job(job, layers, method);
  check_embedding_scheme(job, layers, method);
  method.quantizes_activations &= !is_dense && fits_to_served_activations(method);
  method.rounds_passed_scales = plan.storage == Storage::kCompressedTensors;
  // Release 0.2.0 quantized such layers anew.
  if (!job.is_continued) method.passed = find_passed_layers(model, method, log);
  return plan;
}

}  // namespace shardpress
