#include "methods/step.h"

#include <fmt/format.h>

#include <array>

#include "base/strings.h"

namespace shardpress {
namespace {

const char* describe_fallback(Fallback fallback) {
  if (fallback == Fallback::kUncorrected) return "left uncorrected";
  return fallback == Fallback::kPrunedByWanda ? "pruned by Wanda" : "rounded to nearest";
}

}  // namespace

extern const Step kCorrect, kKeepUncompressed, kPrune, kQuantize, kMeasure;

std::span<const Step* const> steps() {
  static constexpr std::array kSteps{&kCorrect, &kKeepUncompressed, &kPrune, &kQuantize, &kMeasure};
  return kSteps;
}

Needs LayerMethod::needs() const {
  Needs all{.statistics = smoothing != nullptr,
            .held_out = smoothing != nullptr && smoothing->rule == Smoothing::Rule::kAwq,
            .moves_weights = smoothing != nullptr};
  for (const Step* step : steps()) all |= step->needs(*this);
  return all;
}

// Narrow layers suffer too. The ratio is where GPTQ with the default damping draws level with plain
// rounding, on SmolLM2.
bool CompressContext::has_few_tokens() const {
  constexpr double kTokensPerInput = 2.4;
  return real(tokens) < kTokensPerInput * real(widest);
}

bool is_sparse(const CompressedLayer& layer) {
  // More than a quantized source of 3 bits or more has by itself.
  constexpr double kPrunedShare = 0.4;
  const LinearSpec& spec = *layer.linear->spec;
  return layer.method.pruning != nullptr ||
         real(layer.outcome.zeros_at_risk) >= kPrunedShare * real(spec.rows * spec.columns);
}

void LayerSet::compress() {
  for (const Step* step : steps()) step->apply(*this);
}

// The more damping, the nearer a solver stays to plain rounding.
HessianOptions LayerSet::steadied(HessianOptions settings) const {
  // Less than the default is the job's own choice.
  if (!context.has_few_tokens() || settings.damping < HessianOptions().damping) return settings;
  settings.damping =
      std::max(settings.damping, real(context.widest) / real(std::max<Index>(context.tokens, 1)));
  return settings;
}

HessianOptions LayerSet::damped(const HessianOptions& asked, const CholeskyFactor* factor,
                                CompressedLayer& layer) const {
  HessianOptions settings = steadied(asked);
  if (factor != nullptr) settings.damping = factor->damping();
  layer.outcome.damping = settings.damping;
  return settings;
}

void LayerSet::release_factor() {
  factor_.reset();
  factored_with_.reset();
}

const CholeskyFactor* LayerSet::factor_for(CompressedLayer& layer, const HessianOptions& asked,
                                           Fallback instead) {
  const HessianOptions settings = steadied(asked);
  if (factored_with_ != settings) {
    context.clock.enter(Phase::kFactor);
    factor_.reset();
    factor_ =
        CholeskyFactor::of(context.worker, inputs.hessian_view(), settings, context.panel_rows);
    factored_with_ = settings;
  }
  if (!factor_ || factor_->damping() != settings.damping) {
    const Fallback fallback = factor_ ? Fallback::kDampingRaised : instead;
    layer.outcome.fallback = std::max(layer.outcome.fallback, fallback);
    if (complaints_.insert(fallback).second) complain(settings.damping, fallback);
  }
  if (!factor_) return nullptr;
  layer.outcome.damping = factor_->damping();
  return &*factor_;
}

void LayerSet::complain(double damping, Fallback instead) {
  std::vector<std::string> names;
  names.reserve(layers.size());
  for (const CompressedLayer& layer : layers) names.push_back(layer.module());
  const std::string problem = fmt::format("the Hessian of {} cannot be factored with damping {}",
                                          join(names, ", "), damping);
  context.worker.cluster.together([&] {
    if (!context.method.strict) return;
    throw RunError(context.model.checkpoint().folder(), problem + ", and the job is strict",
                   "calibrate on more and more varied text, or raise the job's damping");
  });
  context.log.warn(problem +
                   (factor_ ? fmt::format("; raised it to {:g}", factor_->damping())
                            : fmt::format(" or more; {} instead", describe_fallback(instead))));
}

}  // namespace shardpress
