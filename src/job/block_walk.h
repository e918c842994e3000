#pragma once

// The calibrated way through a model: all ranks work on one block at a time.

#include <vector>
#include "compress/block_compressor.h"
#include "job/plan.h"
#include "job/report.h"

namespace shardpress {

class BlockWalk {
 public:
  /// Collective. `batches` are those of all groups. Throws `InputError` if the job's saved
  /// statistics are of another model. Writes nothing.
  BlockWalk(Worker worker, const Job& job, const StoredModel& model, const Plan& plan,
            const CalibrationBatches& batches, Rooms rooms, Log& log);

  /// Collective. No rank is still writing when it throws an `AgreedError`.
  [[nodiscard]] RankWork run(const Crew& crew, const Path& folder);

 private:
  void check_statistics(const SavedStatistics& saved) const;
  /// The plan's method, with each layer's sparsity settled.
  [[nodiscard]] Method allocate();
  [[nodiscard]] const ShardGroup& shards_of(const BlockSpec& block) const;
  [[nodiscard]] std::vector<ShardGroup> other_shards() const;
  void compress_blocks(const Method& method, PhaseClock& clock, ShardWriter& writer,
                       RankWork& work);
  void encode(const CompressedLayer& layer, TensorPieces& pieces) const;
  void encode(const BlockSpec& block, CacheScales scales, TensorPieces& pieces) const;
  void encode_smoothed_vectors(const Block& block, TensorPieces& pieces) const;

  Worker worker_;
  const Cluster& all_;
  const Job& job_;
  const StoredModel& model_;
  const Plan& plan_;
  Log& log_;
  CalibrationBatches batches_;
  Rooms rooms_;
};

}  // namespace shardpress
