#pragma once

// Error correction across layers, the idea of GPTAQ, Qronos and QEP: a layer is fitted so that, on
// the compressed model's inputs, it gives the dense model's outputs.

#include <span>
#include "methods/solver/cholesky_factor.h"
#include "runtime/part_sums.h"
#include "runtime/walk.h"

namespace shardpress {

/// The dense model, run beside the compressed one and a site ahead of it.
///
/// A layer's goal is what this rank's rows of it should give, without their bias. For a layer that
/// adds to the residual, that also makes up for the residual's error, except at tokens with
/// massive activations. Only the goals of held-out samples are kept.
class ReferenceModel {
 public:
  /// A reference model for these blocks, or one expert. It takes `track` along with it, whose first
  /// `fitted` batches are not held out. Not collective.
  ReferenceModel(Worker worker, const Architecture& model, std::span<const BlockSpec> blocks,
                 TrackStores track, Index fitted, ActivationPool& pool);

  /// Collective. Runs what comes before the first site of a stage.
  void begin(const Block& block, Stage stage);
  /// Collective. Runs a site whose weights are still dense, and makes no goals.
  void advance(const Block& block, const Site& site) { executor_.advance(block, site, track_); }
  /// The same, but calls `use` with each fitted batch while its goals are at hand. `compressed` has
  /// not yet passed the site.
  void advance(const Block& block, const Site& site, TrackStores compressed,
               const std::function<void(Index batch)>& use);

  /// The goal of one of that site's layers, for the batch at hand or one that is held out.
  [[nodiscard]] Operand goal(const Linear& linear, Index batch);

  /// The most rows of goals that a rank holds for these blocks.
  [[nodiscard]] static Index goal_rows(const RankPosition& position, const Architecture& model,
                                       std::span<const BlockSpec> blocks);
  [[nodiscard]] static StoreBytes goal_bytes(const Load& load);
  /// The cost of making goals, beyond that of the executor's `advance`. It holds those of one
  /// batch.
  [[nodiscard]] static Cost goal_cost(const Load& load, const BlockSpec& block, const Site& site);

 private:
  void make_goals(const Block& block, const Site& site, TrackStores compressed, Index batch,
                  const std::vector<Matrix>& outputs, Operand goals);

  Worker worker_;
  TrackStores track_;
  Index fitted_;
  ActivationStore held_out_goals_;
  Operand goals_at_hand_;
  BlockExecutor executor_;
  std::map<const Linear*, Range> places_;
};

/// The sums that give the least-squares step from a layer's weights to those that best give its
/// goals.
class CorrectionSums {
 public:
  CorrectionSums(Worker worker, const Linear& linear, Batches batches);

  void add(ReferenceModel& reference, Index batch, int part, Operand input);
  /// Collective. `hessian` is of the same batches, and `factors` is its factorization.
  [[nodiscard]] PaddedMatrix solve(Matrix hessian, const CholeskyFactor& factors) &&;

  /// The cost of all `add` calls, which hold the sums.
  [[nodiscard]] static Cost add_cost(const LayerShape& layer, bool of_expert);
  /// The cost of `solve`, with the sums as `held`.
  [[nodiscard]] static Cost solve_cost(const LayerShape& layer);

 private:
  Backend* device_;
  const Linear* linear_;
  /// The sum over tokens of goal * input', as a `padded_view`.
  PartSum sums_;
};

}  // namespace shardpress
