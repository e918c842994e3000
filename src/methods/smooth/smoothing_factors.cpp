#include "methods/smooth/smoothing_factors.h"

#include <cmath>
#include <numeric>

#include "device/kernels/kernel.h"
#include "methods/output_error.h"
#include "methods/quantize/rounding.h"
#include "methods/quantize/scale_search.h"

namespace shardpress {
namespace {

using Features = std::vector<FeatureStatistic>;

// Further from the mean, a folded factor could take float16 weights out of their range.
constexpr double kWidestFactor = 64;
constexpr int kAwqExponents = 11;
constexpr double kAwqStep = 0.075;

Features pool(const Features& features, const std::vector<Index>& sources) {
  Features pooled(std::ranges::max(sources) + 1);
  for (std::size_t i = 0; i < features.size(); ++i) {
    FeatureStatistic& sum = pooled[sources[i % sources.size()]];
    sum = {sum.squares + features[i].squares, std::max(sum.largest, features[i].largest)};
  }
  return pooled;
}

// Collective. For each source, over all the layers' rows, added in the order of their tiles.
Features measure_weights(Worker worker, const SmoothingProblem& problem) {
  Features tiles;
  for (const Linear* linear : problem.layers) {
    const Index tile = linear->partition.tile();
    const Buffer<FeatureStatistic> own(worker.device,
                                       ceil_div(linear->rows.size(), tile) * linear->spec->columns);
    worker.device.launch(MeasureColumns{linear->weights(), tile, own.data()});
    const Features all = worker.cluster.concatenate(own.download());
    tiles.insert(tiles.end(), all.begin(), all.end());
  }
  return pool(tiles, problem.sources);
}

// Factors with these logarithms, about a geometric mean of 1. One that is not finite comes from an
// idle input or an empty column, which is left as it is.
std::vector<float> centred(const std::vector<double>& logarithms) {
  double sum = 0;
  double count = 0;
  for (const double each : logarithms) {
    if (!std::isfinite(each)) continue;
    sum += each;
    ++count;
  }
  std::vector<float> factors;
  factors.reserve(logarithms.size());
  for (const double each : logarithms) {
    const double factor = std::isfinite(each) ? std::exp(each - sum / count) : 1;
    factors.push_back(static_cast<float>(std::clamp(factor, 1 / kWidestFactor, kWidestFactor)));
  }
  return factors;
}

// Xiao et al., 2023.
std::vector<float> smoothquant_factors(const Features& inputs, const Features& weights,
                                       double strength) {
  std::vector<double> logarithms(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    logarithms[i] = strength * std::log(double{inputs[i].largest}) -
                    (1 - strength) * std::log(double{weights[i].largest});
  }
  return centred(logarithms);
}

struct AwqCandidate {
  double exponent;
  bool is_over_column;
};

// The first changes nothing.
std::vector<AwqCandidate> awq_candidates(Smoothing::Base base) {
  std::vector<AwqCandidate> candidates{{0, false}};
  for (int i = 1; i < kAwqExponents; ++i) {
    if (base != Smoothing::Base::kInput) candidates.push_back({i * kAwqStep, true});
    if (base != Smoothing::Base::kRatio) candidates.push_back({i * kAwqStep, false});
  }
  return candidates;
}

std::vector<float> awq_factors(const Features& inputs, const Features& weights,
                               AwqCandidate candidate) {
  std::vector<double> logarithms(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const double column = candidate.is_over_column ? weights[i].squares : 1;
    logarithms[i] = candidate.exponent * std::log(inputs[i].squares / column) / 2;
  }
  return centred(logarithms);
}

// Layers that are smoothed and not quantized are made ready for W4A16.
WeightFormat format_for(const Method& method, const LinearSpec& linear) {
  if (const Quantization* own = method.quantization_of(linear.module)) return own->scheme.weights;
  WeightFormat format = scheme_named("W4A16").weights;
  format.group_size = std::gcd(format.group_size, linear.columns);
  return format;
}

// Collective. For each choice of factors, the squared error that rounding to nearest then leaves in
// the layers' outputs, if the inputs are uncorrelated.
std::vector<double> rounding_errors(Worker worker, const Method& method,
                                    const SmoothingProblem& problem, const Features& inputs,
                                    const std::vector<std::vector<float>>& choices) {
  Backend& device = worker.device;
  const WeightFormat format = format_for(method, *problem.layers.front()->spec);
  std::vector<PaddedMatrix> scaled;
  std::vector<PaddedMatrix> rounded;
  std::vector<OwnRows> siblings;
  std::vector<RowSums> sums;
  for (const Linear* linear : problem.layers) {
    const Index rows = linear->rows.size();
    scaled.emplace_back(device, rows, linear->spec->columns);
    siblings.emplace_back(rounded.emplace_back(device, rows, linear->spec->columns).view(),
                          linear->rows.begin, linear->spec->rows);
    sums.emplace_back(worker, rows, std::ssize(choices));
  }
  for (Index choice = 0; choice < std::ssize(choices); ++choice) {
    const std::vector<float> columns = by_column(choices[choice], problem.sources);
    std::vector<float> squares = relative_squares(inputs);
    for (std::size_t i = 0; i < squares.size(); ++i) squares[i] /= columns[i] * columns[i];
    const Buffer factors(device, columns);
    const Buffer importance(device, squares);
    for (std::size_t i = 0; i < siblings.size(); ++i) {
      device.launch(Rescale{problem.layers[i]->weights(), scaled[i].view(), factors.data()});
      device.launch(Convert{scaled[i].view(), rounded[i].view()});
    }
    std::vector<QuantizedRows> scales = choose_scales(worker, siblings, format, method.type);
    for (std::size_t i = 0; i < siblings.size(); ++i) {
      const Matrix errors = rounded[i].view();
      round_to_grid(device, errors, FloatType::kF32, scales[i]);
      device.launch(Combine{errors, scaled[i].view(), -1, errors});
      sums[i].add(choice, errors, errors, importance.data());
    }
  }
  std::vector<double> errors(choices.size());
  for (const RowSums& layer : sums) {
    std::ranges::transform(errors, layer.totals(), errors.begin(), std::plus{});
  }
  return errors;
}

// Lin et al., 2024.
SmoothingFactors search_awq(Worker worker, const Method& method, const SmoothingProblem& problem,
                            const Features& inputs, const Features& weights) {
  const std::vector<AwqCandidate> candidates = awq_candidates(method.smoothing.value().base);
  std::vector<std::vector<float>> choices;
  choices.reserve(candidates.size());
  for (const AwqCandidate each : candidates) choices.push_back(awq_factors(inputs, weights, each));
  const std::vector<double> errors =
      rounding_errors(worker, method, problem, problem.inputs, choices);
  const auto best = std::ranges::min_element(errors) - errors.begin();
  if (best == 0) return {};
  return {std::move(choices[best]), candidates[best].exponent};
}

}  // namespace

SmoothingFactors choose_smoothing(Worker worker, const Method& method,
                                  const SmoothingProblem& problem) {
  const Smoothing& smoothing = method.smoothing.value();
  const Features inputs = pool(problem.inputs, problem.sources);
  const Features weights = measure_weights(worker, problem);
  if (smoothing.rule == Smoothing::Rule::kSmoothQuant) {
    return {smoothquant_factors(inputs, weights, smoothing.strength), smoothing.strength};
  }
  SmoothingFactors best = search_awq(worker, method, problem, inputs, weights);
  if (best.values.empty() || problem.held_out.empty()) return best;
  const std::vector<double> errors =
      rounding_errors(worker, method, problem, problem.held_out,
                      {std::vector<float>(inputs.size(), 1), best.values});
  return errors[1] <= errors[0] ? best : SmoothingFactors{.declined = true};
}

std::vector<float> by_column(const std::vector<float>& factors, const std::vector<Index>& sources) {
  std::vector<float> columns;
  columns.reserve(sources.size());
  for (const Index source : sources) columns.push_back(factors[source]);
  return columns;
}

Cost smoothing_cost(const Method& method, const LayerShape& layer) {
  const Cost measuring{.scratch = ceil_div(layer.rows, layer.tile) * layer.spec.columns *
                                  Index{sizeof(FeatureStatistic)}};
  const Smoothing& smoothing = method.smoothing.value();
  if (smoothing.rule != Smoothing::Rule::kAwq) return measuring;
  const Index candidates = std::ssize(awq_candidates(smoothing.base));
  // Scaling, copying, subtracting and summing, beside the rounding itself.
  constexpr double kComparing = 6;
  return Cost{.held = 2 * layer.copy() + layer.rows * candidates * Index{sizeof(double)}}
             .then(rounding_cost(layer, format_for(method, layer.spec)))
             .add(Phase::kSmooth, Unit::kValues, kComparing * layer.weights())
             .repeated(real(candidates))
             .in(Phase::kSmooth) += measuring;
}

}  // namespace shardpress
