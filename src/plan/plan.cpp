#include "plan/plan.h"

#include <fmt/format.h>

#include <climits>

#include "formats/gguf/tensor_table.h"
#include "formats/modelopt/algorithms.h"
#include "formats/modelopt/modelopt_output.h"
#include "formats/paddle/paddle.h"
#include "plan/calibration.h"
#include "plan/engine_check.h"
#include "plan/last_pass.h"
#include "plan/layer_choice.h"
#include "plan/layer_names.h"
#include "plan/output_tensors.h"
#include "plan/quality_samples.h"
#include "plan/resolve.h"
#include "plan/source.h"
#include "runtime/checks.h"
#include "stream/exported_files.h"
#include "stream/masking.h"

namespace shardpress {
namespace {

// Refuses a plan that the job's bitmask format cannot hold.
void check_maskable(const Job& job, const StoredModel& model, const Plan& plan, Log& log) {
  const std::string format(name_of(job.format->bitmask.value()));
  for (const LinearSpec* linear : model.inventory().linears()) {
    const std::optional<QuantizedLayout> layout = plan.layout_of(linear->module);
    if (!layout || !layout->packed) continue;
    throw InputError(job.name,
                     fmt::format("{} masks floats, INT8 and FP8, but {} would be packed ({})",
                                 format, linear->module, layout->describe()),
                     "use W8A8 or FP8_DYNAMIC, or remove 'format'");
  }
  if (!plan.method.prunes() && !plan.method.quantizes()) {
    throw InputError(job.name, format + " has nothing to mask in this job",
                     "add 'prune', or remove 'format'");
  }
  const bool makes_two_of_four =
      std::ranges::all_of(model.inventory().linears(), [&](const LinearSpec* linear) {
        const Pruning* pruning = plan.method.pruning_of(linear->module);
        if (pruning == nullptr) return !plan.method.changes(linear->module);
        const std::optional<SparsityPattern>& pattern = pruning->pattern;
        return pattern && 4 % pattern->period == 0 && 2 * pattern->kept <= pattern->period;
      });
  if (job.format->bitmask == BitmaskFormat::kTwoOfFour) {
    if (!makes_two_of_four) {
      throw InputError(job.name, format + " holds 2:4 weights only",
                       "use --set prune.pattern=2:4, or the format sparse-bitmask");
    }
    if (model.inventory().has_conv1d()) {
      throw InputError(job.name,
                       format + " masks along stored rows, and Conv1D layers are transposed",
                       "use the format sparse-bitmask");
    }
  }
  warn_or_refuse(job, unread_by_loaders(*job.format->bitmask), "remove 'format' to store the zeros",
                 log);
}

SideFiles side_files_of(const Job& job, const Checkpoint& source) {
  SideFileChoice choice{job.copy, job.name, job.input_files()};
  // Repacking changes no code, so the source's scales still describe the weights.
  for (const char* name : {"act_scales.json", "weight_scales.json"}) {
    if (job.format_options.repack_w4a8 && std::filesystem::exists(source.folder() / name))
      choice.patterns.emplace_back(name);
  }
  return find_side_files(source, choice);
}

void log_what_is_carried(const StoredModel& model, const Plan& plan, Log& log) {
  log_side_files(plan.side_files, log);
  const std::vector<FusedSet>& sets = model.inventory().sets;
  const Fields config = model.checkpoint().config();
  for (const bool auxiliary : {true, false}) {
    const auto first = std::ranges::find_if(sets, [&](const FusedSet& set) {
      const std::string& module = set.layers.front().module;
      return set.on_request && set.role == Role::kBody && !plan.method.changes(module) &&
             is_auxiliary(config, module) == auxiliary;
    });
    if (first == sets.end()) continue;
    log.info(fmt::format("leaving {} as they are, such as {}",
                         auxiliary ? "towers and layers past the last block"
                                   : "the layers that only 'include' compresses",
                         first->layers.front().module));
  }
}

void log_reading_of_recipe(const Job& job, const StoredModel& model, Log& log) {
  for (const std::string& remark : job.remarks) log.info(remark);
  if (!job.matches_loaded_names) return;
  const LayerNames names(job, model);
  for (const auto* entries : {&job.ignore, &job.override_matches, &job.pruning_matches}) {
    for (const ModulePattern& entry : *entries) {
      if (names.takes_stored_names(entry))
        log.info("'" + entry.text() + "' matches only the checkpoint's own names, and takes those");
    }
  }
  const std::vector<const LinearSpec*> linears = model.inventory().linears();
  for (const ModulePattern& entry : job.ignore) {
    if (entry.matches("lm_head") || std::ranges::any_of(linears, [&](const LinearSpec* each) {
          return names.match(entry, each->module);
        }))
      continue;
    log.info("ignore entry '" + entry.text() + "' matches no layer that could be compressed");
  }
}

// Settles the `length` of the samples, if the job has any.
Plan plan_without_data(const Job& job, const StoredModel& model, std::optional<Index>& length,
                       Log& log) {
  log_reading_of_recipe(job, model, log);
  if (job.method.keeps.masks && !job.method.needs_calibration() && !model.is_described()) {
    throw InputError(job.name, "masks are kept only for the architectures that calibration takes",
                     "remove 'keep'; the zeros of the output show the mask");
  }
  if (job.writes_blocks() || job.method.keeps.imatrix) {
    const GgufArchitecture& kind = gguf_architecture_of(model.checkpoint().config());
    if (job.method.keeps.imatrix)
      static_cast<void>(list_gguf_entries(kind, model.architecture(), job.model));
  }
  if (!job.writes_blocks() &&
      std::filesystem::is_regular_file(model.source().checkpoint().folder()))
    log.warn("a GGUF file has no tokenizer files, so copy the original model's into the output");
  // This refuses a model that cannot be run, before anything that would matter only if it could.
  if (job.method.walks_blocks() || job.needs_calibration()) {
    length = length.value_or(default_sample_length(model.architecture()));
  }
  if (job.format->has_shards) warn_of_tiny_shards(job.max_shard_bytes, log);
  Plan plan = plan_files_of(job, model, log);
  plan.side_files = side_files_of(job, model.source().checkpoint());
  check_side_files(job, plan.side_files);
  if (const Transformed* changes = model.transformed())
    plan.notes.insert(plan.notes.end(), changes->notes.begin(), changes->notes.end());
  log_what_is_carried(model, plan, log);
  if (plan.exported) {
    plan.config = plan.exported->config;
    std::erase_if(plan.side_files.carried,
                  [&](const std::string& name) { return plan.exported->texts.contains(name); });
    log_warnings(*plan.exported, log);
    plan.engines = check_last_pass_engines(job, *plan.exported);
  }

  plan.source_card = read_source_card(model.source().checkpoint().folder(), plan.side_files, log);
  plan.resolved_job = write_resolved_job(job, plan.method, length);
  return plan;
}

}  // namespace

Plan plan_shards_of(const Job& job, const StoredModel& model, Log& log) {
  refuse_w4a8_codes(model.checkpoint());
  Plan plan = resolve(job, model, log);
  if (plan.method.walks_blocks()) check_walkable(job, model, plan.method, log);
  const bool is_for_vllm = job.engine == "auto" || engine_named(job.engine) == Engine::kVllm;
  // On a GPU, vLLM takes a byte for each code as packed codes.
  plan.packs_all = is_for_vllm && !job.format->has_last_pass() && !job.format->bitmask;
  plan.facts = look_up_model(model.checkpoint().config(), model.inventory());
  PlannedTensors tensors = plan_tensors(model, plan);
  check_experts(job, model);
  if (job.format->bitmask) check_maskable(job, model, plan, log);
  const Declaration declaration(job, model, plan.facts, plan, tensors);
  plan.config =
      make_output_config(model.checkpoint().config_json(), model.cast(), declaration.summary());
  if (plan.storage == Storage::kModelOpt)
    plan.descriptions[kModelOptFileName] = make_modelopt_file(declaration.summary().value());
  if (!job.format->has_last_pass()) {
    plan.engines = check_engines(job, model, plan, declaration, log);
    plan.notes = explain_engines(job, plan.engines);
  }
  std::vector sets = split_by_block(std::move(tensors), model.inventory());
  // A job that release 0.2.0 began keeps its files.
  if (plan.method.walks_blocks() && !job.is_continued) {
    for (std::vector<PlannedTensor>& set : sets) spread_experts(set, job.max_shard_bytes);
  }
  plan.shards = plan_shards(std::move(sets), job.max_shard_bytes);
  return plan;
}

Plan plan_files_of(const Job& job, const StoredModel& model, Log& log) {
  const auto plan_shards = [&] { return plan_shards_of(job, model, log); };
  return job.format->has_last_pass() ? plan_with_last_pass(job, model, plan_shards, log)
                                     : plan_shards();
}

Index Plan::file_bytes() const {
  if (exported) return exported->file_bytes();
  Index bytes = shard_bytes();
  for (const PlannedShard& shard : all_shards()) bytes += std::ssize(shard.header());
  return bytes;
}

Index Plan::shard_bytes() const {
  Index bytes = 0;
  for (const PlannedShard& shard : all_shards()) bytes += shard.tensor_bytes();
  return bytes;
}

Dialect Plan::dialect() const {
  if (storage == Storage::kNativeFp8) return Dialect::kNativeFp8;
  return storage == Storage::kModelOpt ? Dialect::kModelOpt : Dialect::kCompressedTensors;
}

std::optional<QuantizedLayout> Plan::layout_of(const std::string& module) const {
  const Quantization* quantization = method.quantization_of(module);
  if (quantization == nullptr || storage == Storage::kDense) return std::nullopt;
  if (storage == Storage::kModelOpt)
    return QuantizedLayout::of_modelopt(quantization->scheme, method.type);
  QuantizedLayout layout = QuantizedLayout::of(quantization->scheme);
  if (packs_all && layout.weights.grid.bits < CHAR_BIT) layout.packed = true;
  if (storage == Storage::kNativeFp8) {
    layout.dialect = Dialect::kNativeFp8;
    layout.model_type = method.type;
  }
  return layout;
}

Index Plan::stored_bytes(const StoredModel& model, const LinearSpec& linear) const {
  const std::optional<QuantizedLayout> layout = layout_of(linear.module);
  if (!layout) return plan_dense_weight(model, linear).bytes();
  Index bytes = 0;
  for (const TensorSpec& part : layout->tensors(linear, method.type)) bytes += part.bytes();
  return bytes;
}

std::span<const Sample> Plan::calibration_rows() const {
  return samples ? samples->rows : std::span<const Sample>();
}

Index Plan::fitted_tokens() const {
  Index tokens = calibration_tokens();
  const std::span rows = calibration_rows();
  for (Index i = 0; i < std::ssize(rows); ++i) {
    if (is_among_spread(i, std::ssize(rows), held_out)) tokens -= std::ssize(rows[i]);
  }
  return tokens;
}

Index Plan::calibration_tokens() const {
  if (statistics) return statistics->provenance().tokens;
  Index tokens = 0;
  for (const Sample& row : calibration_rows()) tokens += std::ssize(row);
  return tokens;
}

std::vector<std::string> Plan::file_names() const {
  std::vector<std::string> names = side_files.carried;
  names.emplace_back(kConfigName);
  if (std::ranges::count(names, kCardName) == 0) names.emplace_back(kCardName);
  if (exported) {
    std::ranges::move(exported->file_names(), std::back_inserter(names));
    return names;
  }
  names.emplace_back(kIndexName);
  for (const auto& [name, text] : descriptions) names.push_back(name);
  for (const PlannedShard& shard : all_shards()) names.push_back(shard.name);
  return names;
}

Plan make_plan(const Cluster& cluster, const Job& job, const StoredModel& model, Log& log) {
  std::optional<Index> length = job.length;
  Plan plan = cluster.agreed([&] { return plan_without_data(job, model, length, log); });
  if (job.needs_calibration()) {
    plan_calibration(cluster, job, model, length.value(), plan, log);
  } else {
    cluster.together([&] { check_unread_data(job, plan, log); });
  }
  plan_quality_samples(cluster, job, model, plan, log);
  return plan;
}

}  // namespace shardpress
