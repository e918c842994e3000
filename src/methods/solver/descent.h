#pragma once

#include "device/quantized_rows.h"
#include "methods/layer_shape.h"
#include "methods/method.h"

namespace shardpress {

/// Coordinate descent on the error of a layer's output, which the Hessian measures.
struct Descent {
  Matrix hessian;
  /// Only its damping counts.
  HessianOptions settings;
  Index passes;
  /// The weights whose output is to be reproduced.
  Matrix goal;
  /// If it has data, its zeros mark the weights that stay as they are.
  Matrix pruned;
  /// The grid on which weights must lie; null if any value will do.
  const QuantizedRows* scales = nullptr;
};

void descend(Backend& device, const Descent& descent, Matrix weights, Index tile);

[[nodiscard]] Cost descent_cost(const LayerShape& layer, Index passes);

}  // namespace shardpress
