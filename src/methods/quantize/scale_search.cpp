#include "methods/quantize/scale_search.h"

#include "device/kernels/kernel.h"
#include "methods/solver/tiles.h"

namespace shardpress {
namespace {

// Of the min-max scale.
struct Reach {
  float least;
  float most;
};

Reach reach_of(const WeightFormat& format) {
  if (format.scales == ScaleKind::kPowerOfTwo) return {0.4F, 2};
  // Float grids are dense near zero, so a larger scale may fit better and clips nothing.
  if (format.grid.floating) return format.grid.bits == 4 ? Reach{0.7F, 1.7F} : Reach{0.9F, 1.9F};
  if (format.grid.levels == Levels::kAboveMinimum) {
    // Each end moves from one and a half steps inwards to half a step outwards.
    return {std::max(0.4F, 1 - 3 / format.grid.max), std::min(1.1F, 1 + 1 / format.grid.max)};
  }
  // The fewer the codes, and the more weights share them, the more it pays to clip.
  const float clipping = format.granularity == Granularity::kGroup ? 1.1F : 2.2F;
  const auto bits = static_cast<float>(format.grid.bits);
  return {std::max(0.3F, 1 - clipping * 4 / (bits * bits)), 1 + 1.6F / (bits * bits)};
}

void add_factors(std::vector<float>& factors, Reach reach, int count, float sign) {
  factors.push_back(sign);
  for (int i = 0; i + 1 < count; ++i) {
    const float place = static_cast<float>(i) / static_cast<float>(count - 2);
    factors.push_back(sign * (reach.most + place * (reach.least - reach.most)));
  }
}

std::vector<float> list_factors(const WeightFormat& format, bool may_flip) {
  const int rounds =
      format.scales == ScaleKind::kFloat || format.scales == ScaleKind::kHalf ? 2 : 1;
  const int count = rounds * ScaleCandidates::kRound;
  const int flipped = may_flip ? count * 3 / 8 : 0;
  std::vector<float> factors;
  add_factors(factors, reach_of(format), count - flipped, 1);
  if (may_flip) add_factors(factors, reach_of(format), flipped, -1);
  return factors;
}

}  // namespace

ScaleSearch::ScaleSearch(Backend& device, const Quantization& quantization, FloatType type)
    : device_(&device),
      may_flip_(quantization.negative_scales),
      weighs_inputs_(quantization.scales != Scales::kMse),
      type_(type),
      factors_(device, list_factors(quantization.scheme.weights, may_flip_)) {}

ScaleCandidates ScaleSearch::candidates(const QuantizedRows& scales) const {
  return {
      .factors = factors_.data(),
      .count = static_cast<int>(factors_.size()),
      .symmetric = scales.format.symmetric,
      .may_flip = may_flip_,
      .kind = scales.format.scales,
      .type = type_,
      .global_scale = scales.global_scale,
      .scaling = scales.format.blocks != nullptr ? scales.format.blocks->scaling : BlockScaling(),
      .units = scales.units.data()};
}

void ScaleSearch::weigh(Matrix weights, const std::vector<FeatureStatistic>& inputs,
                        const QuantizedRows& scales) const {
  // A group whose inputs were all idle is judged by its plain error.
  constexpr float kLeastImportance = 1e-20F;
  std::vector<float> values = weighs_inputs_ && !inputs.empty()
                                  ? relative_squares(inputs)
                                  : std::vector<float>(weights.columns, 1);
  for (float& value : values) value = std::max(value, kLeastImportance);
  const Buffer importance(*device_, values);
  device_->launch(WeighScales{weights, importance.data(), candidates(scales), tiled(scales)});
}

std::vector<float> relative_squares(const std::vector<FeatureStatistic>& inputs) {
  const double largest = std::ranges::max(inputs, {}, &FeatureStatistic::squares).squares;
  std::vector<float> values;
  values.reserve(inputs.size());
  for (const FeatureStatistic& input : inputs) {
    values.push_back(largest > 0 ? static_cast<float>(input.squares / largest) : 0);
  }
  return values;
}

Cost ScaleSearch::cost(const LayerShape& layer, bool inside_gptq) {
  constexpr double kWeighing = 300;
  constexpr double kSimulatingGptq = 1200;
  return Cost().add(Phase::kSolve, Unit::kValues,
                    (inside_gptq ? kSimulatingGptq : kWeighing) * layer.weights());
}

}  // namespace shardpress
