#include "calibrate/survey.h"

#include <fmt/format.h>

#include "cluster/stop.h"
#include "runtime/dense_pass.h"
#include "runtime/mixture.h"

namespace shardpress {
namespace {

void record_site(Survey& survey, const Site& site, std::vector<FeatureStatistic> features) {
  const auto shared = std::make_shared<const std::vector<FeatureStatistic>>(std::move(features));
  for (const LinearSpec& linear : site.linears) survey[&linear] = shared;
}

// Each expert's rank surveys it, and tells all the others.
void survey_experts(Worker worker, const StoredModel& model, const BlockSpec& block,
                    const Flow& flow, MemoryPools& pools, Survey& survey) {
  std::vector<BlockFeatures> seen(block.experts().size());
  const auto look = [&](const ExpertJob& job) {
    auto& [batches, values] = *job.tokens.front();
    BlockExecutor executor = job.executor(model.architecture(), 0);
    seen[job.number] =
        survey_block(job.worker, model, job.expert,
                     {&executor, &values.value(), flow.residual != nullptr}, batches);
  };
  run_mixture(worker, model, block, *flow.routing, {flow}, pools, {look});
  for (std::size_t i = 0; i < seen.size(); ++i) {
    for (const Site& site : block.experts()[i].sites)
      record_site(survey, site, worker.cluster.whole().concatenate(seen[i].fitted[&site]));
  }
}

}  // namespace

BlockFeatures survey_block(Worker worker, const StoredModel& model, const Block& block,
                           const Walk& walk, const CalibrationBatches& batches) {
  BlockFeatures features;
  walk_block(block, walk, [&](const Site& site, const std::function<void()>& advance) {
    const auto observe = [&](Range range) {
      std::vector seen = walk.executor->observe(block, site, walk.track, range, false).features;
      check_activations(worker, model, seen, "inputs of " + site.linears.front().module);
      return seen;
    };
    features.fitted[&site] = observe(batches.fitted());
    features.held_out[&site] =
        batches.any_held_out ? observe(batches.held_out()) : std::vector<FeatureStatistic>();
    advance();
  });
  return features;
}

Survey survey_model(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
                    MemoryPools& pools, Log& log) {
  const Architecture& architecture = model.architecture();
  DensePass pass(worker, model, batches, pools);
  Progress progress(log, std::ssize(architecture.blocks));
  Survey survey;
  for (const BlockSpec& spec : architecture.blocks) {
    worker.cluster.together([] { stop_if_asked(); });
    const Block block = pass.reader.next();
    const bool feeds_another = &spec != &architecture.blocks.back();
    const auto route = [&] {
      pass.track.route(worker, pass.executor, block, batches, Lending::of(architecture));
    };
    const Walk walk{&pass.executor, pass.track.stores(), feeds_another, nullptr, route};
    BlockFeatures features = survey_block(worker, model, block, walk, batches);
    if (spec.mixture) {
      const Flow flow = Flow::of(pass.track, *spec.mixture, needs_experts(spec, feeds_another));
      survey_experts(worker, model, spec, flow, pools, survey);
      features.fitted.merge(
          survey_block(worker, model, block, walk.after_experts(), batches).fitted);
    }
    for (auto& [site, seen] : features.fitted) record_site(survey, *site, std::move(seen));
    progress.step_done(fmt::format("surveyed block {}/{}", &spec - architecture.blocks.data() + 1,
                                   architecture.blocks.size()));
  }
  return survey;
}

Survey survey_model(const Cluster& cluster, const StoredModel& model,
                    const SavedStatistics& saved) {
  return cluster.agreed([&] {
    Survey survey;
    for (const BlockSpec* block : model.architecture().blocks_and_experts()) {
      for (const Site& site : block->sites) record_site(survey, site, saved.features(site));
    }
    return survey;
  });
}

void check_activations(Worker worker, const StoredModel& model,
                       const std::vector<FeatureStatistic>& features, const std::string& what) {
  worker.cluster.together([&] {
    for (const FeatureStatistic& feature : features) {
      if (feature.squares <= std::numeric_limits<float>::max()) continue;  // False for NaN.
      throw RunError(model.checkpoint().folder(), "the " + what + " overflow float32",
                     "check the weights before that layer, or use a job without calibration");
    }
  });
}

}  // namespace shardpress
