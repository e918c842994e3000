#pragma once

#include <functional>

#include "checkpoint/stored_model.h"
#include "runtime/block_reader.h"
#include "runtime/mixture.h"

namespace shardpress {

/// What it takes to run batches through a model's blocks as they are stored.
struct DensePass {
  /// Collective.
  DensePass(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
            MemoryPools& pools);

  /// Its residual stream starts as the embedding.
  Track track;
  BlockExecutor executor;
  BlockReader reader;
};

/// Collective. Takes batches through a model's blocks, one after the other, and returns the
/// residual stream.
[[nodiscard]] ActivationStore run_model(Worker worker, const StoredModel& model,
                                        const CalibrationBatches& batches, MemoryPools& pools,
                                        const std::function<void(Index block)>& block_done);

/// What `run_model` needs of a rank, without the residual stream that it returns.
[[nodiscard]] MemoryEstimate running_memory(const Load& load, const StoredModel& model,
                                            WaveShape wave);

}  // namespace shardpress
