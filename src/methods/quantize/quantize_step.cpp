// The step that quantizes: it chooses scales, runs GPTQ if asked to, rounds, and refines the codes.

#include "device/kernels/kernel.h"
#include "methods/output_error.h"
#include "methods/quantize/gptq.h"
#include "methods/quantize/passing.h"
#include "methods/quantize/rounding.h"
#include "methods/solver/descent.h"
#include "methods/step.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

bool needs_factor(const Quantization& quantization) {
  return quantization.gptq || quantization.scales == Scales::kHessian;
}

// Engines round fused layers again, to their largest scale, which would undo a solver's work.
bool scales_layers_apart(const Quantization& quantization) {
  return quantization.scheme.weights.lets_siblings_differ() && !quantization.gptq &&
         quantization.passes == 0;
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

/// The codes of one layer.
struct Fit {
  QuantizedRows rows;
  /// See `CompressedLayer::losses`.
  std::optional<Buffer<double>> losses;
};

bool knows_error(const Quantization& quantization, LayerMethod method) {
  method.quantization = &quantization;
  return method.solver_knows_error();
}

/// `layers` are quantized alike, and solved together.
Cost fit_cost(std::span<const LayerShape> layers, const Quantization& quantization) {
  Cost kept;
  Cost solving;
  Cost refining;
  for (const LayerShape& layer : layers) {
    if (knows_error(quantization, layer.method)) kept.held += layer.rows * Index{sizeof(double)};
    if (quantization.weighs_scales()) solving += ScaleSearch::cost(layer, false);
    if (needs_factor(quantization)) solving += gptq_cost(layer, quantization, std::ssize(layers));
    if (quantization.passes > 0) {
      solving.held += layer.copy();
      refining += descent_cost(layer, quantization.passes);
      refining.held += layer.copy();
    }
    kept += rounding_cost(layer, quantization.scheme.weights);
  }
  return (kept += solving.keeping(0)) += refining.keeping(0);
}

Cost quantization_cost(std::span<const LayerShape> layers) {
  Cost cost;
  for (auto first = layers.begin(), end = first; first != layers.end(); first = end) {
    while (end != layers.end() && fused_name(end->spec.module) == fused_name(first->spec.module) &&
           end->method.quantization == first->method.quantization)
      ++end;
    const Quantization* quantization = first->method.quantization;
    if (quantization == nullptr) continue;
    cost += fit_cost({first, end}, *quantization);
    if (!first->load.batches.any_held_out || !quantization->needs().held_out) continue;
    cost += fit_cost({first, end}, without_refinements(*quantization));
    for (const LayerShape& layer : std::span(first, end))
      (cost += Cost{.held = layer.copy()}) += HeldOut::cost(layer);
  }
  return cost;
}

/// Rounds a layer's weights once the solver has moved them, and refines the codes towards `goal`.
void finish_codes(LayerSet& set, const Quantization& quantization, const CholeskyFactor* factor,
                  CompressedLayer& layer, const GptqLayer& own, Matrix goal, QuantizedRows& rows) {
  Backend& device = set.context.worker.device;
  set.context.clock.enter(Phase::kRound);
  const bool is_plain = factor == nullptr && quantization.scales == Scales::kMinMax &&
                        !layer.method.needs().moves_weights;
  round_to_grid(device, own.weights,
                is_plain ? rows.format.rounding_steps(set.context.method.type) : FloatType::kF32,
                rows);
  if (quantization.passes == 0) return;

  set.context.clock.enter(Phase::kSolve);
  descend(device,
          {.hessian = set.inputs.hessian_view(),
           .settings = set.damped(quantization.hessian_options, factor, layer),
           .passes = quantization.passes,
           .goal = goal,
           .pruned = own.keep_zeros ? goal : Matrix{},
           .scales = &rows},
          own.weights, own.tile);
  round_to_grid(device, own.weights, FloatType::kF32, rows);
}

/// Quantizes a matrix for each of the set's layers. A solver takes the factor of `options`.
std::vector<Fit> fit(LayerSet& set, const Quantization& quantization, const HessianOptions& options,
                     const std::vector<Matrix>& matrices) {
  const CompressContext& context = set.context;
  Backend& device = context.worker.device;
  context.clock.enter(Phase::kRound);
  std::vector<OwnRows> siblings;
  for (std::size_t i = 0; i < set.layers.size(); ++i) {
    const Linear& linear = *set.layers[i].linear;
    siblings.emplace_back(matrices[i], linear.rows.begin, linear.spec->rows);
  }
  std::vector<Fit> fits;
  const std::ptrdiff_t together = scales_layers_apart(quantization) ? 1 : std::ssize(siblings);
  for (auto first = siblings.begin(); first != siblings.end(); first += together) {
    for (QuantizedRows& rows : choose_scales(context.worker, {first, first + together},
                                             quantization.scheme.weights, context.method.type))
      fits.push_back({std::move(rows)});
  }
  std::optional<ScaleSearch> search;
  if (quantization.scales != Scales::kMinMax)
    search.emplace(device, quantization, context.method.type);

  const CholeskyFactor* factor = nullptr;
  std::vector<PaddedMatrix> goals;
  std::vector<GptqLayer> layers;
  for (std::size_t i = 0; i < set.layers.size(); ++i) {
    CompressedLayer& layer = set.layers[i];
    auto& [rows, losses] = fits[i];
    if (needs_factor(quantization))
      factor = set.factor_for(layer, options, Fallback::kRoundedToNearest);
    context.clock.enter(Phase::kSolve);
    goals.push_back(quantization.passes > 0 ? copy_of(device, matrices[i]) : PaddedMatrix());
    if (quantization.weighs_scales()) search->weigh(matrices[i], set.inputs.features, rows);
    if (factor != nullptr && knows_error(quantization, layer.method))
      losses.emplace(device, std::vector<double>(rows.rows));
    layers.push_back({matrices[i], layer.linear->partition.tile(), &rows, is_sparse(layer),
                      losses ? losses->data() : nullptr});
  }
  if (factor != nullptr) {
    apply_gptq(
        device, *factor, layers,
        {.block_columns = device.tile_sizes(context.model.architecture().hidden).solver_columns,
         .moves = quantization.gptq,
         .search = quantization.scales == Scales::kHessian ? &*search : nullptr});
  }
  for (std::size_t i = 0; i < layers.size(); ++i)
    finish_codes(set, quantization, factor, set.layers[i], layers[i], goals[i].view(),
                 fits[i].rows);
  return fits;
}

/// The source's own codes, for each of the set's layers.
std::vector<Fit> pass_through(LayerSet& set, const WeightFormat& format) {
  const CompressContext& context = set.context;
  context.clock.enter(Phase::kRound);
  std::vector<Fit> results;
  for (const CompressedLayer& layer : set.layers) {
    const Linear& linear = *layer.linear;
    QuantizedMatrix stored{.columns = linear.spec->columns};
    if (!linear.rows.empty()) {
      stored = context.model.layout_of(layer.module())
                   ->load(context.model.checkpoint(), *linear.spec, linear.rows);
    }
    results.push_back({pass_codes(context.worker.device, context.method, format, std::move(stored),
                                  linear.weights())});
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
  // The plain method takes the columns in the same order, and so needs no factor of its own.
  const HessianOptions options = quantization.solver_options();
  std::vector<Fit> results = passes ? pass_through(set, quantization.scheme.weights)
                                    : fit(set, quantization, options, matrices);

  if (checks) {
    std::vector<LayerOutcome> refined;
    refined.reserve(set.layers.size());
    for (const CompressedLayer& layer : set.layers) refined.push_back(layer.outcome);
    std::vector<Fit> plain_results = fit(set, without_refinements(quantization), options, plain);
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
    set.layers[i].quantized = std::move(results[i].rows);
    set.layers[i].losses = std::move(results[i].losses);
    if (!scheme.has_static_inputs()) continue;
    set.layers[i].input_scale =
        scheme.inputs->stored_scale(largest_of(set.inputs.features), set.context.method.type);
  }
}

}  // namespace

bool LayerMethod::solver_knows_error() const {
  return quantization != nullptr && needs_factor(*quantization) && quantization->passes == 0 &&
         pruning == nullptr;
}

Needs Quantization::needs() const {
  const bool is_refined = scales > Scales::kMse || passes > 0;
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
