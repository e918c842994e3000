#pragma once

#include <functional>

#include "checkpoint/stored_model.h"
#include "runtime/block_reader.h"
#include "runtime/executor.h"

namespace shardpress {

/// What it takes to run batches through a model's blocks as they are stored.
struct DensePass {
  /// Collective.
  DensePass(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
            MemoryPools& pools);

  /// It starts as the embedding.
  ActivationStore residual;
  BlockExecutor executor;
  /// What the experts read.
  ActivationStore mixed;
  BlockReader reader;
};

/// Collective. Takes batches through a model's blocks, one after the other, and returns the
/// residual stream.
[[nodiscard]] ActivationStore run_model(Worker worker, const StoredModel& model,
                                        const CalibrationBatches& batches, MemoryPools& pools,
                                        const std::function<void(Index block)>& block_done);

}  // namespace shardpress
