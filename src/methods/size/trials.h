#pragma once

#include <span>
#include <vector>

#include "methods/solver/cholesky_factor.h"
#include "methods/step.h"

namespace shardpress {

/// Collective. The squared error that each quantization would leave in the output of a sample of a
/// layer's dense rows; 0 if its groups do not fit. GPTQ takes `factor`, and without one every
/// quantization rounds to nearest. Scales must not be searched by the Hessian.
[[nodiscard]] std::vector<double> try_quantizations(const CompressContext& context,
                                                    const LinearSpec& layer,
                                                    std::span<const Quantization> quantizations,
                                                    const std::vector<FeatureStatistic>& inputs,
                                                    const CholeskyFactor* factor);

/// The cost of that, on a rank that takes them all.
[[nodiscard]] Cost trials_cost(const Load& load, const LinearSpec& layer,
                               std::span<const Quantization> quantizations);

}  // namespace shardpress
