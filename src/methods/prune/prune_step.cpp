// The step that prunes: by magnitude, Wanda or SparseGPT, and then by coordinate descent.

#include "device/kernels/kernel.h"
#include "methods/output_error.h"
#include "methods/prune/pruning.h"
#include "methods/prune/sparsegpt.h"
#include "methods/solver/descent.h"
#include "methods/step.h"

namespace shardpress {
namespace {

Needs pruning_needs(const LayerMethod& method) {
  return method.pruning != nullptr ? method.pruning->needs() : Needs();
}

Cost pruning_cost(std::span<const LayerShape> layers) {
  Cost cost;
  for (const LayerShape& layer : layers) {
    const Pruning* pruning = layer.method.pruning;
    if (pruning == nullptr) continue;
    cost += prune_cost(layer);
    if (pruning->rule == Pruning::Rule::kSparseGpt) cost += sparsegpt_cost(layer);
    if (pruning->passes == 0) continue;
    cost += Cost{.held = layer.copy()}
                .then(descent_cost(layer, pruning->passes))
                .then(HeldOut::cost(layer))
                .keeping(0);
  }
  return cost;
}

void prune_layer(LayerSet& set, CompressedLayer& layer, const Pruning& pruning) {
  Backend& device = set.context.worker.device;
  const Matrix uncompressed = layer.uncompressed.view();
  const Linear& linear = *layer.linear;
  const Matrix weights = linear.weights();
  const Index tile = linear.partition.tile();
  const CholeskyFactor* factor =
      pruning.rule == Pruning::Rule::kSparseGpt
          ? set.factor_for(layer, pruning.solver_options(), Fallback::kPrunedByWanda)
          : nullptr;
  set.context.clock.enter(Phase::kPrune);
  if (factor != nullptr) {
    prune_with_updates(set.context.worker, pruning, *factor, weights, tile, linear.spec->rows);
  } else {
    prune(set.context.worker, pruning, set.inputs.features, weights);
  }
  if (pruning.passes == 0) return;

  set.context.clock.enter(Phase::kSolve);
  const PaddedMatrix plain = copy_of(device, weights);
  descend(device,
          {.hessian = set.inputs.hessian_view(),
           .settings = set.damped(pruning.hessian_options, factor, layer),
           .passes = pruning.passes,
           .goal = uncompressed,
           .pruned = plain.view()},
          weights, tile);
  set.context.clock.enter(Phase::kCheck);
  if (set.held_out == nullptr || set.held_out->accepts(linear, uncompressed, plain.view())) return;
  device.launch(Convert{plain.view(), weights});
  layer.outcome.declined.set(kPruningPasses);
}

void prune_set(LayerSet& set) {
  for (CompressedLayer& layer : set.layers) {
    const std::optional<Pruning> pruning = set.context.method.allocated_pruning_of(layer.module());
    if (!pruning) continue;
    prune_layer(set, layer, *pruning);
    if (set.on_pruned) set.on_pruned(*layer.linear);
  }
}

}  // namespace

Needs Pruning::needs() const {
  const bool solves = rule == Rule::kSparseGpt || passes > 0;
  return {.statistics = uses_activations() || solves || outliers,
          .hessian = solves,
          .survey = outliers || (scope == Scope::kModel && uses_activations()),
          .held_out = passes > 0,
          .moves_weights = solves};
}

HessianOptions Pruning::solver_options() const {
  HessianOptions options = hessian_options;
  if (pattern) options.run = pattern->period;
  return options;
}

extern const Step kPrune{pruning_needs, pruning_cost, prune_set};

}  // namespace shardpress
