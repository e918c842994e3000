#include "calibrate/survey.h"

#include <fmt/core.h>

#include "cluster/stop.h"
#include "runtime/dense_pass.h"
#include "runtime/mixture.h"

namespace shardpress {
namespace {

void record_site(Survey& survey, const std::vector<LinearSpec>& layers,
                 std::vector<FeatureStatistic> features) {
  const auto shared = std::make_shared<const std::vector<FeatureStatistic>>(std::move(features));
  for (const LinearSpec& linear : layers) survey[&linear] = shared;
}

// Each expert's rank surveys it, and tells all the others.
void survey_experts(Worker worker, const StoredModel& model, const BlockSpec& block,
                    const Flow& flow, MemoryPools& pools, Survey& survey) {
  std::vector<BlockFeatures> seen(block.experts().size());
  const auto look = [&](const ExpertJob& job) {
    auto& [batches, values] = *job.tokens.front();
    BlockExecutor executor = job.executor(model.architecture(), 0);
    survey_sites(job.worker, model, executor, job.expert, kMlpSites, values.value(), batches,
                 seen[job.number]);
    if (flow.residual != nullptr) executor.advance(job.expert, kMlpOutput, values.value());
  };
  run_mixture(worker, model, block, *flow.routing, {flow}, pools, {look});
  for (std::size_t i = 0; i < seen.size(); ++i) {
    for (const Site site : kMlpSites) {
      record_site(survey, block.experts()[i].linears[site],
                  worker.cluster.whole().concatenate(seen[i].fitted[site]));
    }
  }
}

}  // namespace

void survey_sites(Worker worker, const StoredModel& model, BlockExecutor& executor,
                  const Block& block, std::span<const Site> sites, ActivationStore& store,
                  const CalibrationBatches& batches, BlockFeatures& features) {
  for (const Site site : block.spec->sites(sites)) {
    const auto observe = [&](Range range) {
      std::vector seen = executor.observe(block, site, store, range, false).features;
      check_activations(worker, model, seen,
                        "inputs of " + block.spec->linears[site].front().module);
      return seen;
    };
    features.fitted[site] = observe(batches.fitted());
    if (batches.any_held_out) features.held_out[site] = observe(batches.held_out());
    if (site != kMlpOutput) executor.advance(block, site, store);
  }
}

Survey survey_model(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
                    MemoryPools& pools, Log& log) {
  const Architecture& architecture = model.architecture();
  auto [residual, executor, mixed, reader] = DensePass(worker, model, batches, pools);
  Progress progress(log, std::ssize(architecture.blocks));
  Survey survey;
  for (const BlockSpec& spec : architecture.blocks) {
    worker.cluster.together([] { stop_if_asked(); });
    const Block block = reader.next();
    const bool feeds_another = &spec != &architecture.blocks.back();
    BlockFeatures features;
    survey_sites(worker, model, executor, block, kAttentionSites, residual, batches, features);
    const Routing routing =
        route(worker, executor, block, batches, residual, mixed, Lending::of(architecture));
    survey_sites(worker, model, executor, block, kMlpSites, residual, batches, features);
    if (feeds_another) executor.advance(block, kMlpOutput, residual);
    survey_experts(worker, model, spec, {&routing, &mixed, feeds_another ? &residual : nullptr},
                   pools, survey);
    for (const Site site : spec.sites())
      record_site(survey, spec.linears[site], features.fitted[site]);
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
      for (const Site site : block->sites())
        record_site(survey, block->linears[site], saved.features(*block, site));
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
