#pragma once

// The factors by which smoothing divides a site's inputs, and multiplies its layers' columns.

#include "methods/layer_shape.h"
#include "methods/method.h"
#include "runtime/executor.h"

namespace shardpress {

struct SmoothingProblem {
  std::vector<const Linear*> layers;
  const std::vector<FeatureStatistic>& inputs;
  /// The statistics of held-out samples; may be empty.
  const std::vector<FeatureStatistic>& held_out;
  /// For each column, the output that it reads. Columns that read the same get the same factor.
  std::vector<Index> sources;
};

struct SmoothingFactors {
  /// A factor for each source; empty if all are 1.
  std::vector<float> values;
  double exponent = 0;
  /// Whether the best factors on the fitted samples did worse than none on the held-out ones.
  bool declined = false;
};

/// Collective.
[[nodiscard]] SmoothingFactors choose_smoothing(Worker worker, const Method& method,
                                                const SmoothingProblem& problem);

/// A factor for each column, from one for each source.
[[nodiscard]] std::vector<float> by_column(const std::vector<float>& factors,
                                           const std::vector<Index>& sources);

/// The cost of `choose_smoothing` for one of a site's layers, which all hold their memory at once.
[[nodiscard]] Cost smoothing_cost(const Method& method, const LayerShape& layer);

}  // namespace shardpress
