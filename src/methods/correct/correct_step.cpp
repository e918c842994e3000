// The step that moves each layer towards the least-squares fit of its reference outputs.

#include "device/kernels/kernel.h"
#include "methods/output_error.h"
#include "methods/step.h"

namespace shardpress {
namespace {

Needs correction_needs(const LayerMethod& method) {
  const bool corrects = method.correction.has_value();
  return {
      .statistics = corrects, .hessian = corrects, .held_out = corrects, .moves_weights = corrects};
}

// Each layer's sums are held from the observation until its own turn is over.
Cost correction_cost(std::span<const LayerShape> layers) {
  Cost cost;
  for (const LayerShape& layer : layers) {
    if (layer.method.correction)
      (cost += CorrectionSums::solve_cost(layer)) += HeldOut::cost(layer);
  }
  return cost.keeping(0);
}

void correct_layer(LayerSet& set, CompressedLayer& layer, CorrectionSums sums) {
  const auto& [smoothing, strength, pruning, quantization] = layer.method;
  // The step would fill in the zeros of a pruned source.
  if (pruning == nullptr && is_sparse(layer)) return;
  // Any order of the columns will do, so take the factor that the next step needs.
  const bool prunes = pruning != nullptr && (pruning->needs().hessian || quantization == nullptr);
  const CholeskyFactor* factor =
      set.factor_for(layer, prunes ? pruning->solver_options() : quantization->solver_options(),
                     Fallback::kUncorrected);
  if (factor == nullptr) return;

  set.context.clock.enter(Phase::kSolve);
  const PaddedMatrix change = std::move(sums).solve(set.inputs.hessian_view(), *factor);
  const Matrix weights = layer.linear->weights();
  double share = strength.value();
  if (set.held_out != nullptr) {
    set.context.clock.enter(Phase::kCheck);
    const double best = set.held_out->best_multiple(*layer.linear, weights, weights, change.view());
    share = best > 0 ? std::min(best, share) : 0;
    if (share == 0) layer.outcome.declined.set(kCorrection);
  }
  layer.outcome.correction = share;
  if (share > 0)
    set.context.worker.device.launch(
        Combine{weights, change.view(), static_cast<float>(share), weights});
}

void correct_set(LayerSet& set) {
  for (CompressedLayer& layer : set.layers) {
    if (auto sums = std::exchange(layer.correction, std::nullopt))
      correct_layer(set, layer, std::move(*sums));
  }
}

}  // namespace

extern const Step kCorrect{correction_needs, correction_cost, correct_set};

}  // namespace shardpress
