#include "report/report.h"

#include <nlohmann/json.hpp>

#include "cluster/host_memory.h"
#include "recipe/built_in.h"
#include "recipe/optional_json.h"
#include "runtime/checks.h"

namespace shardpress {
namespace {

constexpr int kReportVersion = 1;

Json describe_layer(const LayerOutcome& layer, const Plan& plan, Index tokens) {
  const std::array<Json, 5> fallbacks{nullptr, "damping raised", "not corrected", "pruned by Wanda",
                                      "rounded to nearest"};
  const LinearSpec& spec = *layer.spec;
  const Method& method = plan.method;
  const Quantization* quantization = method.quantization_of(spec.module);
  Json entry{{"name", spec.module},
             {"rows", spec.rows},
             {"columns", spec.columns},
             {"scheme", quantization == nullptr ? Json() : Json(quantization->scheme.name)},
             {"sparsity",
              static_cast<double>(layer.zeros) / static_cast<double>(spec.rows * spec.columns)},
             {"output_error", or_null(layer.output_error)},
             {"fallback", fallbacks.at(static_cast<std::size_t>(layer.fallback))}};
  if (method.passed.contains(spec.module)) entry["passed_through"] = true;
  if (layer.weight_error) entry["weight_error"] = *layer.weight_error;
  if (layer.output_error) entry["output_error_from"] = layer.had_hessian ? "hessian" : "norms";
  if (method.of(spec.module).needs().hessian) {
    entry["damping"] = or_null(layer.damping);
    entry["underdetermined"] = layer.tokens.value_or(tokens) < spec.columns;
  }
  if (method.smoothing) entry["smoothing"] = or_null(layer.smoothing);
  if (method.correction) entry["correction"] = or_null(layer.correction);
  if (plan.held_out > 0 && method.needs().held_out) {
    entry["declined"] = Json::array();
    for (std::size_t i = 0; i < kRefinementKeys.size(); ++i) {
      if (layer.declined[i]) entry["declined"].push_back(kRefinementKeys[i]);
    }
  }
  return entry;
}

Json describe_expert(const ExpertOutcome& expert) {
  return {{"name", expert.spec->name()},
          {"tokens", expert.routed},
          {"borrowed", expert.borrowed},
          {"fallback", expert.borrowed > 0 ? Json("borrowed tokens") : Json()}};
}

Json describe_calibration(const Plan& plan) {
  if (plan.statistics) {
    const Provenance& saved = plan.statistics->provenance();
    return {{"samples", saved.samples},
            {"tokens", saved.tokens},
            {"checksum", saved.data_checksum},
            {"from_statistics", true}};
  }
  if (!plan.samples) return nullptr;
  Json entry{{"samples", plan.samples->rows.size()},
             {"tokens", plan.calibration_tokens()},
             {"available", plan.samples->available},
             {"cut", plan.samples->cut},
             {"dropped", plan.samples->dropped},
             {"checksum", checksum_of(plan.samples->rows)},
             {"held_out", plan.held_out}};
  if (plan.samples->generated > 0) entry["generated"] = plan.samples->generated;
  return entry;
}

const char* fate_of(const LogicalTensor& source, const PlannedTensor* planned) {
  if (source.scales_activations) return "dropped";
  if (planned == nullptr || planned->is_computed()) return "compressed";
  if (source.quantized || source.masked) return "decoded";
  return planned->dtype == source.dtype ? "copied" : "cast";
}

bool is_rewritten(const StoredModel& model, const LogicalTensor& source) {
  const Transformed* changes = model.transformed();
  return changes != nullptr && !source.scales_activations &&
         (changes->rewritten.contains(source.name) ||
          changes->rewritten.contains(source.stored.front()) ||
          model.logical().find(source.name) == nullptr);
}

// What became of each tensor in the source's files.
Json account_for_tensors(const StoredModel& model, const Plan& plan) {
  std::map<std::string_view, const PlannedTensor*> planned;
  for (const PlannedShard& shard : plan.all_shards()) {
    for (const PlannedTensor& tensor : shard.tensors) planned[tensor.name] = &tensor;
  }
  std::map<std::string, std::vector<std::string>> fates;
  const std::vector<std::string> dropped =
      plan.exported ? plan.exported->dropped : std::vector<std::string>();
  for (const auto& [name, tensor] : model.source().logical().tensors()) {
    if (tensor.form == LogicalTensor::Form::kUnfused) continue;
    const bool is_unfused = tensor.form == LogicalTensor::Form::kFused && !planned.contains(name);
    const char* fate = is_unfused ? "unfused" : fate_of(tensor, planned[name]);
    if (plan.shards.empty() && !tensor.scales_activations) fate = "converted";
    if (is_rewritten(model, tensor)) fate = "rewritten";
    std::vector<std::string>& names =
        fates[std::ranges::binary_search(dropped, name) ? "dropped" : fate];
    names.insert(names.end(), tensor.stored.begin(), tensor.stored.end());
  }
  return fates;
}

}  // namespace

std::vector<std::string> gather_accounts(Worker worker, int threads, Index memory_budget,
                                         const StoredModel& model, const RankWork& work) {
  const std::optional<DeviceMemory> memory = worker.device.memory();
  Json own{{"rank", worker.cluster.rank()},
           {"host", Cluster::host()},
           {"device", worker.device.describe()},
           {"threads", threads},
           {"rows_read", model.weight_reads().rows},
           {"weight_bytes_read", model.weight_reads().bytes},
           {"bytes_read", model.checkpoint().bytes_read()},
           {"memory_budget_bytes", memory_budget},
           {"peak_memory_bytes", or_null(peak_memory())},
           {"peak_device_bytes", memory ? Json(memory->peak) : Json()},
           {"spilled_bytes", work.spilled_bytes},
           {"scratch_bytes", work.scratch_bytes},
           {"journal_seconds", work.journal_seconds},
           {"phases", Json::object()},
           {"block_seconds", work.times.blocks},
           {"files_written", Json::array()}};
  for (std::size_t i = 0; i < kPhaseNames.size(); ++i) {
    own["phases"][std::string(kPhaseNames[i])] = work.times.phases[i];
  }
  for (const auto& [name, record] : work.files) own["files_written"].push_back(name);
  return worker.cluster.gather_text(pretty(own));
}

Json make_report(Worker worker, const StoredModel& model, const Plan& plan, const RankWork& work,
                 const std::vector<std::string>& accounts, double seconds) {
  Json ranks = Json::array();
  for (const std::string& entry : accounts) ranks.push_back(Json::parse(entry));
  Json modules = Json::array();
  const Index tokens = plan.fitted_tokens();
  for (const LayerOutcome& layer : work.outcomes)
    modules.push_back(describe_layer(layer, plan, tokens));
  Json experts = Json::array();
  for (const ExpertOutcome& expert : work.experts) experts.push_back(describe_expert(expert));
  Json report{
      {"version", kReportVersion},
      {"program",
       {{"version", program_version()},
        {"device", ranks.front().at("device")},
        {"mpi", Cluster::library()}}},
      {"source", Json::parse(plan.resolved_job).at("model")},
      {"architecture", model.inventory().family},
      {"format", Json::parse(plan.resolved_job).at("format")},
      {"seconds", seconds},
      {"tile_rows", plan.method.walks_blocks()
                        ? Json(Sharding(worker, model.architecture()).tile_sizes().tile_rows)
                        : Json()},
      {"precision", precision_name(worker.precision)},
      {"source_bytes", model.source().logical().stored_bytes()},
      {"output_bytes", plan.tensor_bytes()},
      {"notes", plan.notes},
      {"engines", by_key(plan.engines)},
      {"calibration", describe_calibration(plan)},
      {"modules", std::move(modules)},
      {"experts", std::move(experts)},
      {"groups", worker.groups()},
      {"snapshots", work.snapshots},
      {"resumed", work.earlier_runs == 0 ? Json()
                                         : Json{{"earlier_runs", work.earlier_runs},
                                                {"files", work.earlier_files},
                                                {"replayed_blocks", work.replayed_blocks}}},
      {"source_tensors", account_for_tensors(model, plan)},
      {"ranks", ranks}};
  for (const auto& [key, finding] : plan.findings) report[key] = Json::parse(finding);
  return report;
}

}  // namespace shardpress
