#pragma once

#include "device/kernels/scale_search.h"
#include "device/kernels/statistics.h"
#include "device/quantized_rows.h"
#include "methods/layer_shape.h"
#include "methods/method.h"

namespace shardpress {

/// The scales that are worth trying for a scheme. The min-max scale is always among them.
class ScaleSearch {
 public:
  /// `type` is the model's. Requires a scale for each row, or for each group in it.
  ScaleSearch(Backend& device, const Quantization& quantization, FloatType type);

  [[nodiscard]] ScaleCandidates candidates(const QuantizedRows& scales) const;

  /// Replaces each scale by the one with the least error, weighted by the inputs' sums of squares.
  /// Without inputs, or for `Scales::kMse`, all columns count alike.
  void weigh(Matrix weights, const std::vector<FeatureStatistic>& inputs,
             const QuantizedRows& scales) const;

  /// The work of `weigh`, or of the search inside GPTQ, which rounds a group for each candidate.
  [[nodiscard]] static Cost cost(const LayerShape& layer, bool inside_gptq);

 private:
  Backend* device_;
  bool may_flip_;
  bool weighs_inputs_;
  FloatType type_;
  Buffer<float> factors_;
};

/// The sums of squares, scaled so that the largest is 1.
[[nodiscard]] std::vector<float> relative_squares(const std::vector<FeatureStatistic>& inputs);

}  // namespace shardpress
