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

/// Ways to take part in `run_model`. Any may be null.
struct PassHooks {
  /// Collective.
  std::function<void(Index block)> block_done;
  /// Collective. Called before a block's experts run.
  std::function<void(const Routing& routing)> routed;
  /// Sees an expert whose tokens have become its outputs. Several tasks may be in it at once.
  std::function<void(const ExpertJob& job)> expert_done;
  /// See `CachedKv`.
  std::function<Operand(Index block, Index batch)> cached;
};

/// Collective. Takes batches through a model's blocks, one after the other, and returns the
/// residual stream.
[[nodiscard]] ActivationStore run_model(Worker worker, const StoredModel& model,
                                        const CalibrationBatches& batches, MemoryPools& pools,
                                        const PassHooks& hooks = {});

/// What `run_model` needs of a rank, without the residual stream that it returns. So many
/// `flows` of such samples may pass the experts at once.
[[nodiscard]] MemoryEstimate running_memory(const Load& load, const StoredModel& model,
                                            WaveShape wave, Index flows = 1);

/// The work of taking the samples through all blocks, with even routers, and of reading those.
[[nodiscard]] Cost running_work(const Load& load, WaveShape wave);
[[nodiscard]] Cost reading_work(const Load& load, const StoredModel& model);

}  // namespace shardpress
