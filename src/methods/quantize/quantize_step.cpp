// The step that quantizes: it chooses scales, runs GPTQ if asked to, rounds, and refines the codes.

#include "device/kernels/kernel.h"
#include "methods/output_error.h"
#include "methods/quantize/gptq.h"
#include "methods/quantize/passing.h"
#include "methods/quantize/rounding.h"
#include "methods/solver/descent.h"
#include "methods/step.h"

namespace shardpress {
namespace {

bool needs_factor(const Quantization& quantization) {
  return quantization.gptq || quantization.scales == Scales::kHessian;
}

/// The plain method, which held-out samples compare a refined one with.
Quantization without_refinements(Quantization quantization) {
  quantization.scales = Scales::kMinMax;
  quantization.passes = 0;
  return quantization;
}

Needs quantization_needs(const LayerMethod& method) {
  return method.quantization != nullptr ? method.quantization->needs() : Needs();
}

Cost fit_cost(const LayerShape& layer, const Quantization& quantization) {
  Cost work;
  if (quantization.scales == Scales::kImportance) work += ScaleSearch::cost(layer, false);
  if (needs_factor(quantization)) work += gptq_cost(layer, quantization.scales == Scales::kHessian);
  if (quantization.passes > 0) {
    work += descent_cost(layer, quantization.passes);
    work.scratch += layer.copy();
  }
  return work += rounding_cost(layer, quantization.scheme.weights);
}

Cost quantization_cost(std::span<const LayerShape> layers) {
  Cost cost;
  for (const LayerShape& layer : layers) {
    const Quantization* quantization = layer.method.quantization;
    if (quantization == nullptr) continue;
    cost += fit_cost(layer, *quantization);
    if (!layer.load.batches.any_held_out || !quantization->needs().held_out) continue;
    cost += fit_cost(layer, without_refinements(*quantization));
    cost += Cost{.held = layer.copy()}.then(HeldOut::cost(layer));
  }
  return cost;
}

/// Quantizes a matrix for each of the set's layers.
std::vector<QuantizedRows> fit(LayerSet& set, const Quantization& quantization,
                               const std::vector<Matrix>& matrices) {
  Backend& device = set.context.worker.device;
  const Method& method = set.context.method;
  const WeightFormat& format = quantization.scheme.weights;
  set.context.clock.enter(Phase::kRound);
  std::vector<OwnRows> siblings;
  for (std::size_t i = 0; i < set.layers.size(); ++i) {
    const Linear& linear = *set.layers[i].linear;
    siblings.emplace_back(matrices[i], linear.rows.begin, linear.spec->rows);
  }
  std::vector<QuantizedRows> results =
      choose_scales(set.context.worker, siblings, format, method.type);
  std::optional<ScaleSearch> search;
  if (quantization.scales != Scales::kMinMax) search.emplace(device, quantization, method.type);

  for (std::size_t i = 0; i < set.layers.size(); ++i) {
    CompressedLayer& layer = set.layers[i];
    const Matrix weights = matrices[i];
    const Index tile = layer.linear->partition.tile();
    const bool is_pruned = is_sparse(layer);
    const CholeskyFactor* factor =
        needs_factor(quantization)
            ? set.factor_for(layer, quantization.solver_options(), Fallback::kRoundedToNearest)
            : nullptr;
    set.context.clock.enter(Phase::kSolve);
    const PaddedMatrix goal = quantization.passes > 0 ? copy_of(device, weights) : PaddedMatrix();
    if (quantization.scales == Scales::kImportance) {
      search->weigh(weights, set.inputs.features, results[i]);
    }
    if (factor != nullptr) {
      apply_gptq(device, *factor, weights, tile, results[i],
                 {.keep_zeros = is_pruned,
                  .moves = quantization.gptq,
                  .search = quantization.scales == Scales::kHessian ? &*search : nullptr});
    }
    set.context.clock.enter(Phase::kRound);
    const bool is_plain = factor == nullptr && !search && !layer.method.needs().moves_weights;
    round_to_grid(device, weights, is_plain ? format.rounding_steps(method.type) : FloatType::kF32,
                  results[i]);
    if (quantization.passes == 0) continue;

    set.context.clock.enter(Phase::kSolve);
    descend(device,
            {.hessian = set.inputs.hessian_view(),
             .settings = set.damped(quantization.hessian_options, factor, layer),
             .passes = quantization.passes,
             .goal = goal.view(),
             .pruned = is_pruned ? goal.view() : Matrix{},
             .scales = &results[i]},
            weights, tile);
    round_to_grid(device, weights, FloatType::kF32, results[i]);
  }
  return results;
}

/// The source's own codes, for each of the set's layers.
std::vector<QuantizedRows> pass_through(LayerSet& set, const WeightFormat& format) {
  const CompressContext& context = set.context;
  context.clock.enter(Phase::kRound);
  std::vector<QuantizedRows> results;
  for (const CompressedLayer& layer : set.layers) {
    const Linear& linear = *layer.linear;
    QuantizedMatrix stored{.columns = linear.spec->columns};
    if (!linear.rows.empty()) {
      stored = context.model.layout_of(layer.module())
                   ->load(context.model.checkpoint(), *linear.spec, linear.rows);
    }
    results.push_back(pass_codes(context.worker.device, context.method, format, std::move(stored),
                                 linear.weights()));
  }
  return results;
}

void quantize_set(LayerSet& set) {
  if (set.layers.front().method.quantization == nullptr) return;
  const Quantization& quantization = *set.layers.front().method.quantization;
  Backend& device = set.context.worker.device;
  const bool passes = set.context.method.passed.contains(set.layers.front().module());
  const bool checks = !passes && set.held_out != nullptr && quantization.needs().held_out;
  std::vector<Matrix> matrices;
  std::vector<PaddedMatrix> copies;
  std::vector<Matrix> plain;
  for (const CompressedLayer& layer : set.layers) {
    matrices.push_back(layer.linear->weights());
    if (checks) plain.push_back(copies.emplace_back(copy_of(device, matrices.back())).view());
  }
  std::vector<QuantizedRows> results =
      passes ? pass_through(set, quantization.scheme.weights) : fit(set, quantization, matrices);

  if (checks) {
    std::vector<LayerOutcome> refined;
    refined.reserve(set.layers.size());
    for (const CompressedLayer& layer : set.layers) refined.push_back(layer.outcome);
    std::vector<QuantizedRows> plain_results = fit(set, without_refinements(quantization), plain);
    set.context.clock.enter(Phase::kCheck);
    for (std::size_t i = 0; i < set.layers.size(); ++i) {
      if (set.held_out->accepts(*set.layers[i].linear, set.layers[i].uncompressed.view(),
                                plain[i])) {
        set.layers[i].outcome = refined[i];
        continue;
      }
      device.launch(Convert{plain[i], matrices[i]});
      results[i] = std::move(plain_results[i]);
      set.layers[i]
          .outcome.declined.set(kSearchedScales, quantization.scales != Scales::kMinMax)
          .set(kRoundingPasses, quantization.passes > 0);
    }
  }
  const Scheme& scheme = quantization.scheme;
  for (std::size_t i = 0; i < set.layers.size(); ++i) {
    set.layers[i].quantized = std::move(results[i]);
    if (!scheme.has_static_inputs()) continue;
    set.layers[i].input_scale =
        scheme.inputs->stored_scale(largest_of(set.inputs.features), set.context.method.type);
  }
}

}  // namespace

Needs Quantization::needs() const {
  const bool is_refined = scales != Scales::kMinMax || passes > 0;
  return {.statistics = gptq || is_refined || scheme.has_static_inputs(),
          .hessian = needs_factor(*this) || passes > 0,
          .held_out = is_refined};
}

HessianOptions Quantization::solver_options() const {
  HessianOptions options = hessian_options;
  if (scales == Scales::kHessian) options.run = scheme.weights.group_size;
  return options;
}

extern const Step kQuantize{quantization_needs, quantization_cost, quantize_set};

}  // namespace shardpress
