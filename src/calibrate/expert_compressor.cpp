#include "calibrate/expert_compressor.h"

#include <fmt/format.h>
#include <algorithm>
#include <ranges>
#include "base/strings.h"
#include "calibrate/survey.h"

namespace shardpress {
namespace {

// Each flow's place in `ExpertJob::tokens`.
struct FlowList {
  std::vector<Flow> all;

  std::optional<std::size_t> add(const std::optional<Flow>& flow) {
    if (!flow) return std::nullopt;
    all.push_back(*flow);
    return all.size() - 1;
  }
};

class ExpertCompressor {
 public:
  ExpertCompressor(const CompressContext& context, const ExpertFlows& flows,
                   const Calibration& calibration, const BlockSink& sink)
      : context_(context),
        calibration_(calibration),
        sink_(sink),
        observed_(flows_.add(flows.observed)),
        ideal_(flows_.add(flows.ideal)),
        before_(flows_.add(flows.before)),
        after_(flows_.add(flows.after)) {
    flows_.all.insert(flows_.all.end(), flows.further.begin(), flows.further.end());
  }

  [[nodiscard]] const std::vector<Flow>& flows() const { return flows_.all; }

  [[nodiscard]] std::vector<LayerOutcome> compress(const ExpertJob& job, const Route& route) const {
    const Architecture& model = context_.model.architecture();
    if (before_) job.run(model, *before_);
    std::vector<LayerOutcome> outcomes = calibrate(job, route.routed + route.borrowed);
    if (after_) job.run(model, *after_);
    if (sink_.expert_done) sink_.expert_done(job);
    return outcomes;
  }

 private:
  [[nodiscard]] std::vector<LayerOutcome> calibrate(const ExpertJob& job, Index tokens) const {
    const Architecture& model = context_.model.architecture();
    // What there is to say is said for the whole block, from the outcomes.
    Log silent(false);
    PhaseClock stopped(job.worker.device, false);
    const CompressContext context{job.worker,
                                  context_.model,
                                  context_.method,
                                  stopped,
                                  silent,
                                  0,
                                  std::min(tokens, context_.tokens),
                                  job.expert.spec->widest_input()};
    const CalibrationBatches none;
    const Calibration calibration{observed_ ? job.tokens[*observed_]->batches : none,
                                  calibration_.saved, false, calibration_.committed};
    std::optional<BlockExecutor> executor;
    Walk walk;
    if (observed_) {
      walk = {&executor.emplace(job.executor(model, *observed_)),
              &job.tokens[*observed_]->values.value(), false};
    }
    Smoothed smoothed;
    if (context.method.smoothing) {
      smoothed =
          smooth(job.worker, context.model, context.method,
                 survey_block(job.worker, context.model, job.expert, walk, calibration.batches),
                 job.expert);
    }
    walk.needs_output = observed_ && flows()[*observed_].residual != nullptr;
    std::optional<ReferenceModel> reference;
    if (ideal_)
      reference.emplace(job.worker, model, std::span(job.expert.spec, 1),
                        &job.tokens[*ideal_]->values.value(), calibration.batches.fitted_count,
                        job.pool);
    return SiteCalibration{
        context, calibration, job.expert, walk, reference ? &*reference : nullptr, smoothed, sink_}
        .run();
  }

  const CompressContext& context_;
  const Calibration& calibration_;
  const BlockSink& sink_;
  FlowList flows_;
  std::optional<std::size_t> observed_;
  std::optional<std::size_t> ideal_;
  std::optional<std::size_t> before_;
  std::optional<std::size_t> after_;
};

// Collective. Takes the outcomes of this rank's experts, by number.
std::vector<LayerOutcome> share(const CompressContext& context, const BlockSpec& block,
                                const Routing& routing,
                                const std::vector<std::vector<LayerOutcome>>& by_expert) {
  struct Numbered {
    std::size_t expert;
    LayerOutcome outcome;
  };
  std::vector<Numbered> own;
  for (std::size_t expert = 0; expert < by_expert.size(); ++expert) {
    for (const LayerOutcome& outcome : by_expert[expert]) own.push_back({expert, outcome});
  }
  std::vector<Numbered> all = context.worker.cluster.whole().concatenate(own);
  std::ranges::stable_sort(all, {}, &Numbered::expert);

  std::vector<LayerOutcome> outcomes;
  for (std::size_t expert = 0; expert < by_expert.size(); ++expert) {
    for (const Site& site : block.experts()[expert].sites) {
      for (const LinearSpec& linear : site.linears) {
        if (!context.method.changes(linear.module)) continue;
        LayerOutcome& outcome = outcomes.emplace_back(all.at(outcomes.size()).outcome);
        outcome.spec = &linear;
        const Route& route = routing.routes[expert];
        outcome.tokens = outcome.tokens.value_or(route.routed + route.borrowed);
      }
    }
  }
  return outcomes;
}

void announce_borrowing(const CompressContext& context, const BlockSpec& block,
                        const Routing& routing) {
  const auto borrows = [](const Route& route) { return route.borrowed > 0; };
  const auto first = std::ranges::find_if(routing.routes, borrows);
  if (first == routing.routes.end() || !calibrates_experts(context.method, block)) return;
  const std::string problem =
      fmt::format("too few tokens go to {}, such as {}, which has {}",
                  counted(std::ranges::count_if(routing.routes, borrows), "expert"),
                  block.experts()[first - routing.routes.begin()].name(), first->routed);
  context.worker.cluster.together([&] {
    if (!context.method.strict) return;
    throw RunError(context.model.checkpoint().folder(), problem + ", and the job is strict",
                   "calibrate on more and more varied text");
  });
  context.log.warn(problem + "; each borrows others, and the report lists them");
}

void announce_fallbacks(const std::vector<LayerOutcome>& outcomes, Log& log) {
  const auto fell_back = [](const LayerOutcome& each) { return each.fallback != Fallback::kNone; };
  const auto first = std::ranges::find_if(outcomes, fell_back);
  if (first == outcomes.end()) return;
  log.warn(fmt::format(
      "the job's damping is too little for {} of experts, such as {}; the report gives each one's "
      "fallback",
      counted(std::ranges::count_if(outcomes, fell_back), "layer"), first->spec->module));
}

}  // namespace

std::vector<LayerOutcome> compress_experts(const CompressContext& context, const BlockSpec& block,
                                           const Routing& routing, const ExpertFlows& flows,
                                           const Calibration& calibration, MemoryPools& pools,
                                           const BlockSink& sink) {
  if (calibration.committed == nullptr) announce_borrowing(context, block, routing);
  const ExpertCompressor compressor(context, flows, calibration, sink);
  std::vector<std::vector<LayerOutcome>> by_expert(block.experts().size());
  const auto pause = [&] {
    context.clock.enter(Phase::kWrite);
    if (sink.pause) sink.pause();
  };
  pause();
  run_mixture(context.worker, context.model, block, routing, compressor.flows(), pools,
              {.expert =
                   [&](const ExpertJob& job) {
                     by_expert[job.number] = compressor.compress(job, routing.routes[job.number]);
                   },
               .wave_done = pause,
               .clock = &context.clock,
               .writers = sink.writers});
  if (calibration.committed != nullptr) return {};
  std::vector<LayerOutcome> outcomes = share(context, block, routing, by_expert);
  announce_fallbacks(outcomes, context.log);
  return outcomes;
}

bool calibrates_experts(const Method& method, const BlockSpec& block) {
  for (const BlockSpec& expert : block.experts()) {
    for (const Site& site : expert.sites) {
      if (needs_of(method, site).statistics) return true;
    }
  }
  return false;
}

}  // namespace shardpress
