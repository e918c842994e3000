#include "methods/site_compressor.h"

#include <fmt/core.h>

#include <ranges>

#include "base/strings.h"
#include "device/kernels/kernel.h"
#include "methods/output_error.h"
#include "methods/prune/pruning.h"
#include "methods/prune/sparsegpt.h"
#include "methods/quantize/gptq.h"
#include "methods/quantize/rounding.h"
#include "methods/solver/descent.h"

namespace shardpress {
namespace {

// With fewer tokens, solvers fit the samples at the cost of all other text, in narrow layers too.
// The ratio is where GPTQ with the default damping draws level with plain rounding, on SmolLM2.
bool has_few_tokens(const CompressContext& context) {
  constexpr double kTokensPerInput = 2.4;
  return static_cast<double>(context.tokens) <
         kTokensPerInput * static_cast<double>(context.widest);
}

HessianOptions hessian_options_of(const Quantization& quantization) {
  HessianOptions settings = quantization.hessian_options;
  if (quantization.scales == Scales::kHessian) {
    settings.run = quantization.scheme.weights.group_size;
  }
  return settings;
}

HessianOptions hessian_options_of(const Pruning& pruning) {
  HessianOptions settings = pruning.hessian_options;
  if (pruning.pattern) settings.run = pruning.pattern->period;
  return settings;
}

// With the damping that the factorization, if there is one, turned out to need.
HessianOptions as_damped(HessianOptions settings, const CholeskyFactor* factors,
                         LayerOutcome& outcome) {
  if (factors != nullptr) settings.damping = factors->damping();
  outcome.damping = settings.damping;
  return settings;
}

const char* describe(Fallback fallback) {
  if (fallback == Fallback::kUncorrected) return "left uncorrected";
  return fallback == Fallback::kPrunedByWanda ? "pruned by Wanda" : "rounded to nearest";
}

}  // namespace

Index widest_input(const BlockSpec& block) {
  Index widest = 0;
  for (const LinearSpec& linear : block.linears | std::views::join)
    widest = std::max(widest, linear.columns);
  return widest;
}

// The more damping, the nearer a solver stays to plain rounding.
HessianOptions SiteCompressor::steadied(HessianOptions settings) const {
  // Less than the default is the job's own choice.
  if (!has_few_tokens(context_) || settings.damping < HessianOptions().damping) return settings;
  const auto tokens = static_cast<double>(std::max<Index>(context_.tokens, 1));
  settings.damping = std::max(settings.damping, static_cast<double>(context_.widest) / tokens);
  return settings;
}

bool SiteCompressor::is_sparse(const CompressedLayer& layer) const {
  // More than a quantized source of 3 bits or more has by itself.
  constexpr double kPrunedShare = 0.4;
  const LinearSpec& spec = *layer.linear->spec;
  return context_.method.pruning_of(spec.module) != nullptr ||
         static_cast<double>(layer.outcome.zeros_at_risk) >=
             kPrunedShare * static_cast<double>(spec.rows * spec.columns);
}

const CholeskyFactor* SiteCompressor::factorization_for(CompressedLayer& layer,
                                                        const HessianOptions& asked,
                                                        Fallback instead) {
  const HessianOptions settings = steadied(asked);
  if (factored_with_ != settings) {
    context_.clock.enter(Phase::kFactor);
    factorization_.reset();
    factorization_ =
        CholeskyFactor::of(context_.worker, inputs_.hessian_view(), settings, context_.panel_rows);
    factored_with_ = settings;
  }
  if (!factorization_ || factorization_->damping() != settings.damping) {
    const Fallback fallback = factorization_ ? Fallback::kDampingRaised : instead;
    layer.outcome.fallback = std::max(layer.outcome.fallback, fallback);
    if (complaints_.insert(fallback).second) complain(settings.damping, fallback);
  }
  if (!factorization_) return nullptr;
  layer.outcome.damping = factorization_->damping();
  return &*factorization_;
}

void SiteCompressor::complain(double damping, Fallback instead) {
  std::vector<std::string> names;
  names.reserve(layers_.size());
  for (const CompressedLayer& layer : layers_) names.push_back(layer.module());
  const std::string problem = fmt::format("the Hessian of {} cannot be factored with damping {}",
                                          join(names, ", "), damping);
  context_.worker.cluster.together([&] {
    if (!context_.method.strict) return;
    throw RunError(context_.model.checkpoint().folder(), problem + ", and the job is strict",
                   "calibrate on more and more varied text, or raise the job's damping");
  });
  context_.log.warn(problem + (factorization_
                                   ? fmt::format("; raised it to {:g}", factorization_->damping())
                                   : fmt::format(" or more; {} instead", describe(instead))));
}

void SiteCompressor::correct(CompressedLayer& layer, CorrectionStep step) {
  // Any order will do, so take the factorization that the next stage needs.
  const Pruning* pruning = context_.method.pruning_of(layer.module());
  const Quantization* quantization = context_.method.quantization_of(layer.module());
  // The step would fill in the zeros of a pruned source.
  if (pruning == nullptr && is_sparse(layer)) return;
  const bool prunes = pruning != nullptr && (pruning->needs_hessian() || quantization == nullptr);
  const HessianOptions settings =
      prunes ? hessian_options_of(*pruning) : hessian_options_of(*quantization);
  const CholeskyFactor* factors = factorization_for(layer, settings, Fallback::kUncorrected);
  if (factors == nullptr) return;

  context_.clock.enter(Phase::kSolve);
  const PaddedMatrix change = std::move(step).solve(inputs_.hessian_view(), *factors);
  const Matrix weights = layer.linear->weights();
  double share = context_.method.correction.value();
  if (held_out_ != nullptr) {
    context_.clock.enter(Phase::kCheck);
    const double best = held_out_->best_multiple(*layer.linear, weights, weights, change.view());
    share = best > 0 ? std::min(best, share) : 0;
    if (share == 0) layer.outcome.declined.set(kCorrection);
  }
  layer.outcome.correction = share;
  if (share > 0)
    device_.launch(Combine{weights, change.view(), static_cast<float>(share), weights});
}

void SiteCompressor::compress(const std::function<void(const Linear&)>& pruned) {
  const Method& method = context_.method;
  std::vector<PaddedMatrix> uncompressed(layers_.size());
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    CompressedLayer& layer = layers_[i];
    if (!inputs_.features.empty()) uncompressed[i] = copy_of(device_, layer.linear->weights());
    if (const std::optional<Pruning> pruning = method.allocated_pruning_of(layer.module())) {
      prune_layer(layer, *pruning, uncompressed[i].view());
      pruned(*layer.linear);
    }
  }
  const Quantization* quantization = method.quantization_of(layers_.front().module());
  if (quantization != nullptr) quantize(*quantization, uncompressed);
  factorization_.reset();
  factored_with_.reset();

  context_.clock.enter(Phase::kCheck);
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const Linear& linear = *layers_[i].linear;
    if (quantization == nullptr && has_moved(layers_[i])) {
      device_.launch(Rescale{.input = linear.weights(),
                             .output = linear.weights(),
                             .type = context_.model.weight_type(*linear.spec)});
    }
    if (inputs_.features.empty()) continue;
    LayerOutcome& outcome = layers_[i].outcome;
    if (context_.tokens < linear.spec->columns) outcome.tokens = context_.tokens;
    // On the few tokens that they were fitted to, any weights look good.
    outcome.had_hessian = inputs_.hessian.size() > 0 && !has_few_tokens(context_);
    outcome.output_error = relative_output_error(context_.worker, inputs_, outcome.had_hessian,
                                                 linear, uncompressed[i]);
  }
}

bool SiteCompressor::has_moved(const CompressedLayer& layer) const {
  const Pruning* pruning = context_.method.pruning_of(layer.module());
  return context_.method.smoothing || context_.method.correction ||
         (pruning != nullptr && pruning->needs_hessian());
}

void SiteCompressor::prune_layer(CompressedLayer& layer, const Pruning& pruning,
                                 Matrix uncompressed) {
  const Linear& linear = *layer.linear;
  const Matrix weights = linear.weights();
  const Index tile = linear.partition.tile();
  const CholeskyFactor* factors =
      pruning.rule == Pruning::Rule::kSparseGpt
          ? factorization_for(layer, hessian_options_of(pruning), Fallback::kPrunedByWanda)
          : nullptr;
  context_.clock.enter(Phase::kPrune);
  if (factors != nullptr) {
    prune_with_updates(context_.worker, pruning, *factors, weights, tile, linear.spec->rows);
  } else {
    prune(context_.worker, pruning, inputs_.features, weights);
  }
  if (pruning.passes == 0) return;

  context_.clock.enter(Phase::kSolve);
  const PaddedMatrix plain = copy_of(device_, weights);
  descend(device_,
          {.hessian = inputs_.hessian_view(),
           .settings = as_damped(steadied(pruning.hessian_options), factors, layer.outcome),
           .passes = pruning.passes,
           .goal = uncompressed,
           .pruned = plain.view()},
          weights, tile);
  context_.clock.enter(Phase::kCheck);
  if (held_out_ == nullptr || held_out_->accepts(linear, uncompressed, plain.view())) return;
  device_.launch(Convert{plain.view(), weights});
  layer.outcome.declined.set(kPruningPasses);
}

void SiteCompressor::quantize(const Quantization& quantization,
                              const std::vector<PaddedMatrix>& uncompressed) {
  const bool checks = held_out_ != nullptr && quantization.is_refined();
  std::vector<Matrix> matrices;
  std::vector<PaddedMatrix> copies;
  std::vector<Matrix> plain;
  for (const CompressedLayer& layer : layers_) {
    matrices.push_back(layer.linear->weights());
    if (checks) plain.push_back(copies.emplace_back(copy_of(device_, matrices.back())).view());
  }
  std::vector<QuantizedRows> results = fit(quantization, matrices);

  if (checks) {
    Quantization unrefined = quantization;
    unrefined.scales = Scales::kMinMax;
    unrefined.passes = 0;
    std::vector<LayerOutcome> refined;
    refined.reserve(layers_.size());
    for (const CompressedLayer& layer : layers_) refined.push_back(layer.outcome);
    std::vector<QuantizedRows> plain_results = fit(unrefined, plain);
    context_.clock.enter(Phase::kCheck);
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      if (held_out_->accepts(*layers_[i].linear, uncompressed[i].view(), plain[i])) {
        layers_[i].outcome = refined[i];
        continue;
      }
      device_.launch(Convert{plain[i], matrices[i]});
      results[i] = std::move(plain_results[i]);
      layers_[i]
          .outcome.declined.set(kSearchedScales, quantization.scales != Scales::kMinMax)
          .set(kRoundingPasses, quantization.passes > 0);
    }
  }
  const Scheme& scheme = quantization.scheme;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    layers_[i].quantized = std::move(results[i]);
    if (!scheme.has_static_inputs()) continue;
    layers_[i].input_scale =
        scheme.inputs->stored_scale(largest_of(inputs_.features), context_.method.type);
  }
}

std::vector<QuantizedRows> SiteCompressor::fit(const Quantization& quantization,
                                               const std::vector<Matrix>& matrices) {
  const Method& method = context_.method;
  const WeightFormat& format = quantization.scheme.weights;
  context_.clock.enter(Phase::kRound);
  std::vector<OwnRows> siblings;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const Linear& linear = *layers_[i].linear;
    siblings.emplace_back(matrices[i], linear.rows.begin, linear.spec->rows);
  }
  std::vector<QuantizedRows> results =
      choose_scales(context_.worker, siblings, format, method.type);
  std::optional<ScaleSearch> search;
  if (quantization.scales != Scales::kMinMax) search.emplace(device_, quantization, method.type);

  for (std::size_t i = 0; i < layers_.size(); ++i) {
    CompressedLayer& layer = layers_[i];
    const Matrix weights = matrices[i];
    const Index tile = layer.linear->partition.tile();
    const bool is_pruned = is_sparse(layer);
    const CholeskyFactor* factors = quantization.needs_factor()
                                        ? factorization_for(layer, hessian_options_of(quantization),
                                                            Fallback::kRoundedToNearest)
                                        : nullptr;
    context_.clock.enter(Phase::kSolve);
    const PaddedMatrix goal = quantization.passes > 0 ? copy_of(device_, weights) : PaddedMatrix();
    if (quantization.scales == Scales::kImportance) {
      search->weigh(weights, inputs_.features, results[i]);
    }
    if (factors != nullptr) {
      apply_gptq(device_, *factors, weights, tile, results[i],
                 {.keep_zeros = is_pruned,
                  .moves = quantization.gptq,
                  .search = quantization.scales == Scales::kHessian ? &*search : nullptr});
    }
    context_.clock.enter(Phase::kRound);
    const bool is_plain = factors == nullptr && !search && !has_moved(layer);
    round_to_grid(device_, weights, is_plain ? format.rounding_steps(method.type) : FloatType::kF32,
                  results[i]);
    if (quantization.passes == 0) continue;

    context_.clock.enter(Phase::kSolve);
    descend(device_,
            {.hessian = inputs_.hessian_view(),
             .settings = as_damped(steadied(quantization.hessian_options), factors, layer.outcome),
             .passes = quantization.passes,
             .goal = goal.view(),
             .pruned = is_pruned ? goal.view() : Matrix{},
             .scales = &results[i]},
            weights, tile);
    round_to_grid(device_, weights, FloatType::kF32, results[i]);
  }
  return results;
}

}  // namespace shardpress
