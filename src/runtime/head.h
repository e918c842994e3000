#pragma once

#include "checkpoint/stored_model.h"
#include "cluster/partition.h"
#include "runtime/block.h"
#include "runtime/input_quantizer.h"

namespace shardpress {

/// The final norm and a rank's rows of the output head.
class Head {
 public:
  static constexpr Index kTilesAtOnce = 8;

  /// Collective. It takes batches of up to so many `tokens`.
  Head(Worker worker, const StoredModel& model, Index tokens);

  /// Replaces this rank's rows.
  void set_weights(Matrix own) const;

  [[nodiscard]] const Partition& vocabulary() const { return vocabulary_; }
  /// The most rows that `logits` can return at once: whole tiles.
  [[nodiscard]] Index most_rows() const { return kTilesAtOnce * vocabulary_.tile(); }

  /// Collective. Chooses the batch for `logits`, by this rank's rows of its residual stream.
  void select(Operand own);
  /// [ids, tokens], for a run of this rank's tiles. Valid until the next call.
  [[nodiscard]] Matrix logits(Range ids);

  /// The most that one holds of the back end's memory.
  [[nodiscard]] static Index bytes(const Load& load, const StoredModel& model);

 private:
  void read_weights(const StoredModel& model);

  Worker worker_;
  Partition features_;
  Partition vocabulary_;
  InputQuantizer as_served_;
  std::optional<Norm> norm_;
  float scale_;
  float soft_cap_;
  Buffer<std::byte> weight_values_;
  Operand weights_;
  Buffer<float> gathered_;
  Buffer<std::byte> normalized_values_;
  Operand normalized_;
  Buffer<float> logits_;
};

}  // namespace shardpress
