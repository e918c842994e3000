#pragma once

// The calibrated way through a model: all ranks work on one block at a time.

#include <functional>
#include <vector>

#include "calibrate/block_compressor.h"
#include "methods/prune/allocation.h"
#include "plan/plan.h"
#include "report/report.h"
#include "resume/history.h"
#include "resume/journal.h"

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

class BlockWalk {
 public:
  /// Collective. `batches` are those of all groups. Throws `InputError` if the job's saved
  /// statistics are of another model. Writes nothing. See `Snapshots` for `spare_bytes`.
  BlockWalk(Worker worker, const StoredModel& model, const Plan& plan,
            const CalibrationBatches& batches, MemoryPools pools,
            std::function<Index()> spare_bytes, Log& log);

  /// Collective. The statistics of each layer's input in the dense model, for `decide_sparsity`.
  [[nodiscard]] Survey survey();

  /// Collective. Does what the journal lacks. No rank is still writing when it throws an
  /// `AgreedError`.
  [[nodiscard]] RankWork run(const HostContext& context, Journal& journal, PhaseClock& clock);

 private:
  /// What the steps of one run share.
  struct Tools {
    Journal& journal;
    ShardWriter& writer;
    PhaseClock& clock;
  };

  void check_statistics(const SavedStatistics& saved) const;
  [[nodiscard]] const ShardGroup& shards_of(const BlockSpec& block) const;
  [[nodiscard]] std::vector<ShardGroup> other_shards(const History& earlier) const;
  [[nodiscard]] std::vector<BlockStep> steps_after(const History& earlier) const;
  void take_steps(const Tools& tools, RankWork& work);
  void replay_block(BlockCompressor& compressor, Block block, const Journal& journal) const;
  [[nodiscard]] BlockRecord compress_block(BlockCompressor& compressor, Block block,
                                           const Tools& tools) const;
  void add_outcomes(RankWork& work) const;

  Worker worker_;
  const Cluster& all_;
  const StoredModel& model_;
  const Plan& plan_;
  Log& log_;
  CalibrationBatches batches_;
  MemoryPools pools_;
  std::function<Index()> spare_bytes_;
  /// The finished blocks of this run and earlier ones, by number.
  std::map<Index, BlockRecord> records_;
};

}  // namespace shardpress
