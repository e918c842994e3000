#include "compress/expert_compressor.h"

#include <fmt/format.h>
#include <algorithm>
#include <ranges>
#include "base/strings.h"
#include "compress/survey.h"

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
  ExpertCompressor(const Workshop& shop, const ExpertFlows& flows, const SavedStatistics* saved,
                   const BlockSink& sink)
      : shop_(shop),
        saved_(saved),
        sink_(sink),
        observed_(flows_.add(flows.observed)),
        ideal_(flows_.add(flows.ideal)),
        before_(flows_.add(flows.before)),
        after_(flows_.add(flows.after)) {}

  [[nodiscard]] const std::vector<Flow>& flows() const { return flows_.all; }

  [[nodiscard]] std::vector<LayerOutcome> compress(const ExpertJob& job, const Route& route) const {
    const Architecture& model = shop_.model.architecture();
    if (before_) job.run(model, *before_);
    std::vector<LayerOutcome> outcomes = calibrate(job, route.routed + route.borrowed);
    if (after_) job.run(model, *after_);
    return outcomes;
  }

 private:
  [[nodiscard]] std::vector<LayerOutcome> calibrate(const ExpertJob& job, Index tokens) const {
    const Architecture& model = shop_.model.architecture();
    // What there is to say is said for the whole block, from the outcomes.
    Log silent(false);
    PhaseClock stopped(job.worker.device, false);
    const Workshop shop{job.worker,
                        shop_.model,
                        shop_.method,
                        stopped,
                        silent,
                        0,
                        shop_.committed,
                        std::min(tokens, shop_.tokens),
                        widest_input(*job.expert.spec)};
    std::vector<LayerOutcome> outcomes;
    if (!observed_) {
      compress_sites(shop, {CalibrationBatches(), saved_}, job.expert, kMlpSites, {}, sink_,
                     outcomes);
      return outcomes;
    }

    auto& [batches, values] = *job.tokens[*observed_];
    Sweeper sweeper = job.sweeper(model, *observed_);
    Smoothed smoothed;
    if (shop.method.smoothing) {
      BlockFeatures features;
      survey_sites(job.worker, shop.model, sweeper, job.expert, kMlpSites, values.value(), batches,
                   features);
      smoothed = smooth(job.worker, shop.model, shop.method, features, job.expert);
    }
    std::optional<DenseTwin> twin;
    if (ideal_)
      twin.emplace(job.worker, model, std::span(job.expert.spec, 1),
                   job.tokens[*ideal_]->values.value(), job.room);
    const Passage passage{.batches = batches,
                          .sweeper = &sweeper,
                          .stream = &values.value(),
                          .twin = twin ? &*twin : nullptr,
                          .goes_on = flows()[*observed_].residual != nullptr};
    compress_sites(shop, passage, job.expert, kMlpSites, smoothed, sink_, outcomes);
    return outcomes;
  }

  const Workshop& shop_;
  const SavedStatistics* saved_;
  const BlockSink& sink_;
  FlowList flows_;
  std::optional<std::size_t> observed_;
  std::optional<std::size_t> ideal_;
  std::optional<std::size_t> before_;
  std::optional<std::size_t> after_;
};

// Collective. Takes the outcomes of this rank's experts, by number.
std::vector<LayerOutcome> share(const Workshop& shop, const BlockSpec& block,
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
  std::vector<Numbered> all = shop.worker.cluster.whole().concatenate(own);
  std::ranges::stable_sort(all, {}, &Numbered::expert);

  std::vector<LayerOutcome> outcomes;
  for (std::size_t expert = 0; expert < by_expert.size(); ++expert) {
    for (const std::vector<LinearSpec>& site : block.experts()[expert].linears) {
      for (const LinearSpec& linear : site) {
        if (!shop.method.changes(linear.module)) continue;
        LayerOutcome& outcome = outcomes.emplace_back(all.at(outcomes.size()).outcome);
        outcome.spec = &linear;
        const Route& route = routing.routes[expert];
        outcome.tokens = outcome.tokens.value_or(route.routed + route.borrowed);
      }
    }
  }
  return outcomes;
}

void announce_borrowing(const Workshop& shop, const BlockSpec& block, const Routing& routing) {
  const auto borrows = [](const Route& route) { return route.borrowed > 0; };
  const auto first = std::ranges::find_if(routing.routes, borrows);
  if (first == routing.routes.end() || !calibrates_experts(shop.method, block)) return;
  const std::string problem =
      fmt::format("too few tokens go to {}, such as {}, which has {}",
                  counted(std::ranges::count_if(routing.routes, borrows), "expert"),
                  block.experts()[first - routing.routes.begin()].name(), first->routed);
  shop.worker.cluster.together([&] {
    if (!shop.method.strict) return;
    throw RunError(shop.model.checkpoint().folder(), problem + ", and the job is strict",
                   "calibrate on more and more varied text");
  });
  shop.log.warn(problem + "; each borrows others, and the report lists them");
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

std::vector<LayerOutcome> compress_experts(const Workshop& shop, const BlockSpec& block,
                                           const Routing& routing, const ExpertFlows& flows,
                                           const SavedStatistics* saved, Rooms& rooms,
                                           const BlockSink& sink) {
  if (shop.committed == nullptr) announce_borrowing(shop, block, routing);
  const ExpertCompressor compressor(shop, flows, saved, sink);
  std::vector<std::vector<LayerOutcome>> by_expert(block.experts().size());
  const auto pause = [&] {
    shop.clock.enter(Phase::kWrite);
    if (sink.pause) sink.pause();
  };
  pause();
  run_mixture(shop.worker, shop.model, block, routing, compressor.flows(), rooms,
              {.expert =
                   [&](const ExpertJob& job) {
                     by_expert[job.number] = compressor.compress(job, routing.routes[job.number]);
                   },
               .wave_done = pause,
               .clock = &shop.clock});
  if (shop.committed != nullptr) return {};
  std::vector<LayerOutcome> outcomes = share(shop, block, routing, by_expert);
  announce_fallbacks(outcomes, shop.log);
  return outcomes;
}

bool calibrates_experts(const Method& method, const BlockSpec& block) {
  const auto is_calibrated = [&](const LinearSpec& each) {
    return method.needs_input_statistics(each.module);
  };
  return std::ranges::any_of(block.experts(), [&](const BlockSpec& expert) {
    return std::ranges::any_of(expert.linears | std::views::join, is_calibrated);
  });
}

}  // namespace shardpress
