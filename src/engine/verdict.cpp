#include "engine/verdict.h"

#include <tuple>

namespace shardpress {
namespace {

// A run with this name gives the model's result for every job.
constexpr const char* kAllJobs = "all";

auto severity(const EngineVerdict& verdict) {
  return std::tuple(verdict.loading,
                    verdict.loading == Loading::kFails && !verdict.loads_somewhere);
}

EngineVerdict about(const std::string& subject, EngineVerdict result) {
  if (result.loading == Loading::kLoads) return {Loading::kLoads};
  // The detail names the layers of the model that was run, and not the user's.
  const char* lead = result.reason.ends_with("source") ? " (" : " (with a tiny model, ";
  result.reason = result.reason.empty() ? subject : subject + lead + result.reason + ")";
  return result;
}

EngineVerdict probe_verdict(Engine engine, const OutputTraits& output,
                            const OutputTraits::Probe& probe) {
  std::string name = probe.name;
  std::vector<std::string> likes = probe.likes;
  if (engine == Engine::kTransformers && !output.merges_experts && probe.unmerged) {
    if (probe.unmerged->empty()) return {Loading::kLoads};
    name = *probe.unmerged;
    likes.clear();
  }
  std::optional<EngineVerdict> result = look_up_probe(name, engine, output.is_split);
  if (!result) {
    result.emplace();
    for (const std::string& like : likes)
      worsen(*result, look_up_probe(like, engine, output.is_split).value_or(EngineVerdict()));
  }
  return about(probe.example.empty() ? name : name + ", as in " + probe.example, *result);
}

EngineVerdict run_verdict(Engine engine, const SweptModel& swept, const OutputTraits::Run& run) {
  std::optional<EngineVerdict> best;
  const auto runs = swept.find(engine);
  if (runs == swept.end()) return {};
  if (runs->second.contains(kAllJobs)) return runs->second.at(kAllJobs);
  for (const std::string& job : run.jobs) {
    if (!runs->second.contains(job)) continue;
    const EngineVerdict& result = runs->second.at(job);
    if (!best || severity(result) < severity(*best)) best = result;
  }
  return best.value_or(EngineVerdict());
}

}  // namespace

void worsen(EngineVerdict& verdict, const EngineVerdict& other) {
  if (severity(other) > severity(verdict)) verdict = other;
}

EngineVerdict verdict_of(Engine engine, const ModelFacts& model, const OutputTraits& output) {
  const std::string type = "'" + model.type + "' models";
  EngineVerdict verdict{Loading::kLoads};
  if (!model.difference.empty()) verdict = {Loading::kUntested, model.difference};
  for (const SweptModel& swept : model.swept) {
    for (const OutputTraits::Run& run : output.runs) {
      const EngineVerdict result = run_verdict(engine, swept, run);
      if (result.lacks_model) {
        if (model.difference.empty()) return about(type, result);
      } else if (result.loading == Loading::kUntested) {
        worsen(verdict, about(type, {}));
      } else {
        worsen(verdict, about(run.subject + " in " + type, result));
      }
    }
  }
  if (!output.novelty.empty()) worsen(verdict, {Loading::kUntested, output.novelty});
  for (const OutputTraits::Probe& probe : output.probes)
    worsen(verdict, probe_verdict(engine, output, probe));
  return verdict;
}

}  // namespace shardpress
