#pragma once

#include <vector>

#include "device/buffer.h"
#include "device/kernels/pruning.h"
#include "device/kernels/statistics.h"
#include "methods/layer_shape.h"
#include "methods/method.h"

namespace shardpress {

/// The count of zeros that a sparsity means.
[[nodiscard]] inline Index share_of(Index size, double sparsity) {
  return static_cast<Index>(static_cast<double>(size) * sparsity);
}

/// What Wanda multiplies each column's magnitudes by.
[[nodiscard]] std::vector<float> importance_of(const std::vector<FeatureStatistic>& inputs,
                                               bool squared);

/// Finds the lowest scores in each row, or in all ranks' rows. Of equal scores the lowest index
/// goes first.
class ZeroSelector {
 public:
  ZeroSelector(Worker worker, Pruning::Scope scope, Index rows);

  /// Collective. Zeroes the `count` values with the lowest scores, in each row or in all.
  void zero_lowest(Matrix scores, Index count, Matrix values);

  [[nodiscard]] static Index bytes(Index rows, int ranks);

 private:
  void select_threshold(Matrix scores, Index count);

  Worker worker_;
  Pruning::Scope scope_;
  Buffer<Threshold> thresholds_;
  Buffer<RadixSelection> selection_;
  Buffer<std::int32_t> counts_;
  Buffer<Index> histograms_;
};

/// Collective. Zeroes the lowest scores of a matrix, of which `weights` holds this rank's rows, the
/// ranks in order. The count is the sparsity times the size of a row or of the matrix, rounded
/// down. Scores are Wanda's, from `inputs`, unless the rule is magnitude.
void prune(Worker worker, const Pruning& pruning, const std::vector<FeatureStatistic>& inputs,
           Matrix weights);

/// The work of `prune` on each weight, in `Unit::kValues`.
constexpr double kPruningValues = 30;
[[nodiscard]] Cost prune_cost(const LayerShape& layer);

}  // namespace shardpress
