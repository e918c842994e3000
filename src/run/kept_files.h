#pragma once

// What a job's `keep` saves beside its output. HDF5 cannot add to a file in a way that survives a
// kill, so each block has parts of its own, which are merged at the end.

#include "calibrate/block_compressor.h"
#include "calibrate/joint_file.h"
#include "plan/plan.h"

namespace shardpress {

/// One block's parts of the kept files. All methods are collective.
class KeptParts {
 public:
  KeptParts(const Cluster& cluster, const Keeping& keeps, const Path& folder, Index block);

  /// Fills in what the sink needs to feed these files.
  void attach(BlockSink& sink);
  void flush();
  /// Only rank 0's records are of use.
  [[nodiscard]] FileRecords commit();

 private:
  void write_mask(Worker worker, const BlockSpec& block, const Linear& linear);

  Index block_;
  std::optional<JointFile> masks_;
  std::optional<StatisticsWriter> statistics_;
};

/// Collective. Makes the staged files from the parts in the output's journal.
void merge_kept_files(Worker worker, const StoredModel& model, const Plan& plan,
                      const Path& output);

/// The bytes of disk that the parts take, and as much again for the files.
[[nodiscard]] Index kept_bytes(const StoredModel& model, const Method& method);

}  // namespace shardpress
