#pragma once

#include "methods/layer_shape.h"
#include "methods/quantize/scale_search.h"
#include "methods/solver/cholesky_factor.h"

namespace shardpress {

struct GptqOptions {
  /// Whether zeros were pruned, and so must not move.
  bool keep_zeros = false;
  /// If false, no weight moves, and only the scale search runs.
  bool moves = true;
  /// Chooses each group's scale as its turn comes. The factor's runs must be the groups.
  const ScaleSearch* search = nullptr;
};

/// GPTQ (Frantar et al., 2022). Moves each weight to make up for the rounding of those visited
/// before it. Rounding the result to nearest, in float32, then gives GPTQ's codes.
void apply_gptq(Backend& device, const CholeskyFactor& hessian, Matrix weights, Index tile,
                const QuantizedRows& scales, const GptqOptions& how = {});

[[nodiscard]] Cost gptq_cost(const LayerShape& layer, bool searches);

}  // namespace shardpress
