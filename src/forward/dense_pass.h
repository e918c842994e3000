#pragma once

#include <functional>

#include "checkpoint/stored_model.h"
#include "forward/block_reader.h"
#include "forward/sweeper.h"

namespace shardpress {

/// What it takes to run batches through a model's blocks as they are stored.
struct DensePass {
  /// Collective.
  DensePass(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
            Rooms& rooms);

  /// It starts as the embedding.
  Stream residual;
  Sweeper sweeper;
  /// What the experts read.
  Stream mixed;
  BlockReader reader;
};

/// Collective. Takes batches through a model's blocks, one after the other, and returns the
/// residual stream.
[[nodiscard]] Stream run_model(Worker worker, const StoredModel& model,
                               const CalibrationBatches& batches, Rooms& rooms,
                               const std::function<void(Index block)>& block_done);

}  // namespace shardpress
