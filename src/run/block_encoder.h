#pragma once

#include "calibrate/block_compressor.h"
#include "plan/plan.h"

namespace shardpress {

/// Turns a rank's results into its pieces of the planned tensors.
class BlockEncoder {
 public:
  BlockEncoder(Worker worker, const StoredModel& model, const Plan& plan)
      : worker_(worker), model_(model), plan_(plan) {}

  void add(const CompressedLayer& layer, TensorPieces& pieces) const;
  /// What the block has besides its layers: smoothed vectors, and scales for the KV cache.
  void add(const Block& block, const BlockOutcome& outcome, TensorPieces& pieces) const;

 private:
  Worker worker_;
  const StoredModel& model_;
  const Plan& plan_;
};

}  // namespace shardpress
