#include "calibrate/site_sweep.h"

#include <cmath>
#include <ranges>
#include <utility>
#include "calibrate/committed_block.h"
#include "calibrate/survey.h"
#include "cluster/stop.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

// A run that is asked to stop has this long to finish its block, and then gives that up.
constexpr double kSecondsToFinishBlock = 30;

// Layers of one site that the method changes, and that serving engines fuse.
using Layers = std::vector<CompressedLayer>;

std::vector<Layers> select(const Method& method, const Block& block, Site site,
                           const Smoothed& smoothed) {
  std::vector<Layers> sets;
  for (const Linear& linear : block.linears[site]) {
    const std::string& module = linear.spec->module;
    if (!method.changes(module)) continue;
    LayerOutcome outcome{linear.spec};
    if (const std::optional<SmoothingFactors>& factors = smoothed[site]) {
      outcome.smoothing = factors->exponent;
      outcome.declined.set(kSmoothing, factors->declined);
    }
    if (sets.empty() || fused_name(sets.back().front().module()) != fused_name(module))
      sets.emplace_back();
    sets.back().push_back({&linear, outcome});
  }
  return sets;
}

class SiteSweep {
 public:
  SiteSweep(const CompressContext& context, const Passage& passage, const Block& block, Site site,
            const BlockSink& sink)
      : context_(context),
        method_(context.method),
        passage_(passage),
        block_(block),
        site_(site),
        sink_(sink) {}

  void run(std::vector<Layers> sets, std::vector<LayerOutcome>& outcomes) {
    if (passage_.reference != nullptr) prepare_steps(sets);
    InputStatistics inputs = observe();
    if (sink_.statistics != nullptr)
      sink_.statistics->write(context_.worker, *block_.spec, site_, inputs);
    if (method_.inputs != Inputs::kCompressed) advance();
    for (Layers& layers : sets) {
      compress(inputs, layers);
      deliver(layers, outcomes);
      layers.clear();
    }
    inputs = {};
    if (method_.inputs == Inputs::kCompressed) advance();
  }

  // The samples take the same way as in `run`, and so end with the same bits.
  void replay(const std::vector<Layers>& sets) const {
    if (passage_.reference != nullptr) passage_.reference->advance(block_, site_, *passage_.store);
    if (method_.inputs != Inputs::kCompressed) advance();
    context_.worker.cluster.together([&] {
      for (const CompressedLayer& layer : sets | std::views::join)
        context_.committed->load(context_.worker.device, *layer.linear);
    });
    if (method_.inputs == Inputs::kCompressed) advance();
  }

 private:
  void advance() const {
    if (passage_.executor == nullptr || (site_ == kMlpOutput && !passage_.goes_on)) return;
    context_.clock.enter(Phase::kForward);
    passage_.executor->advance(block_, site_, *passage_.store, {.cache = passage_.cache});
  }

  void prepare_steps(const std::vector<Layers>& sets) {
    context_.clock.enter(Phase::kForward);
    passage_.reference->advance(block_, site_, *passage_.store);
    for (const Layers& layers : sets) {
      for (const CompressedLayer& layer : layers) {
        if (method_.corrects(layer.module()))
          steps_.try_emplace(layer.module(), context_.worker, *layer.linear, passage_.batches.all);
      }
    }
  }

  // Empty if the site needs no statistics.
  [[nodiscard]] InputStatistics observe() {
    const std::vector<LinearSpec>& linears = block_.spec->linears[site_];
    bool needed = false;
    bool with_hessian = false;
    for (const LinearSpec& linear : linears) {
      needed = needed || method_.needs_input_statistics(linear.module);
      with_hessian = with_hessian || method_.needs_hessian(linear.module);
    }
    if (!needed) return {};
    context_.clock.enter(Phase::kStatistics);
    if (passage_.executor == nullptr)
      return passage_.saved->read(context_.worker, *block_.spec, site_, with_hessian);
    const InputVisit add_to_steps = [&](Index batch, Operand input) {
      for (auto& [module, step] : steps_)
        step.add(*passage_.reference, batch, passage_.batches.all[batch].part, input);
    };
    InputStatistics inputs =
        passage_.executor->observe(block_, site_, *passage_.store, passage_.batches.fitted(),
                                   with_hessian, steps_.empty() ? InputVisit() : add_to_steps);
    check_activations(context_.worker, context_.model, inputs.features,
                      "inputs of " + linears.front().module);
    return inputs;
  }

  void compress(const InputStatistics& inputs, Layers& layers) {
    for (CompressedLayer& layer : layers) {
      if (!method_.solves(layer.module()) || method_.pruning_of(layer.module()) != nullptr)
        continue;
      layer.outcome.zeros_at_risk =
          count_weights(context_.worker, {layer.linear->weights()}).front().zeros;
    }
    const CalibrationBatches& batches = passage_.batches;
    const HeldOut held_out(
        context_.worker,
        [&](const InputVisit& visit) {
          passage_.executor->for_each_input(block_, site_, *passage_.store, batches.held_out(),
                                            visit);
        },
        batches.all, passage_.reference);
    SiteCompressor compressor(context_, inputs, batches.any_held_out ? &held_out : nullptr, layers);
    for (CompressedLayer& layer : layers) {
      if (auto step = steps_.extract(layer.module()))
        compressor.correct(layer, std::move(step.mapped()));
    }
    compressor.compress([&](const Linear& linear) {
      if (sink_.pruned) sink_.pruned(context_.worker, *block_.spec, linear);
    });
  }

  void deliver(Layers& layers, std::vector<LayerOutcome>& outcomes) const {
    std::vector<Matrix> matrices;
    for (const CompressedLayer& layer : layers) matrices.push_back(layer.linear->weights());
    const std::vector<WeightCounts> census = count_weights(context_.worker, matrices);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      CompressedLayer& layer = layers[i];
      check_fits_type(context_, census[i].non_finite == 0 && std::isfinite(layer.input_scale),
                      layer.module());
      layer.outcome.zeros = census[i].zeros;
      context_.clock.enter(Phase::kWrite);
      sink_.layer(*block_.spec, layer);
      outcomes.push_back(layer.outcome);
    }
  }

  const CompressContext& context_;
  const Method& method_;
  const Passage& passage_;
  const Block& block_;
  Site site_;
  const BlockSink& sink_;
  std::map<std::string, CorrectionStep> steps_;
};

}  // namespace

void compress_sites(const CompressContext& context, const Passage& passage, const Block& block,
                    std::span<const Site> sites, const Smoothed& smoothed, const BlockSink& sink,
                    std::vector<LayerOutcome>& outcomes) {
  for (const Site site : block.spec->sites(sites)) {
    context.worker.cluster.together([] { stop_if_asked(kSecondsToFinishBlock); });
    SiteSweep sweep(context, passage, block, site, sink);
    std::vector<Layers> sets = select(context.method, block, site, smoothed);
    if (context.committed != nullptr) {
      sweep.replay(sets);
    } else {
      sweep.run(std::move(sets), outcomes);
    }
  }
}

void check_fits_type(const CompressContext& context, bool fits, const std::string& module) {
  context.worker.cluster.together([&] {
    if (!fits)
      throw too_large_for_type(context.model.checkpoint().folder(), module, context.method.type);
  });
}

}  // namespace shardpress
