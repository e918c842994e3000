#pragma once

// What a job's `keep` saves beside its output.

#include "compress/block_compressor.h"
#include "compress/joint_file.h"
#include "job/plan.h"

namespace shardpress {

/// Everything is collective.
class KeptFiles {
 public:
  KeptFiles(Worker worker, const Job& job, const StoredModel& model, const Plan& plan);

  /// Fills in what the sink needs to feed these files.
  void attach(BlockSink& sink);
  void flush();
  void commit();

  /// Not collective.
  [[nodiscard]] static Index bytes(const StoredModel& model, const Method& method);

 private:
  void write_mask(Worker worker, const BlockSpec& block, const Linear& linear);

  std::optional<JointFile> masks_;
  std::optional<StatisticsWriter> statistics_;
};

}  // namespace shardpress
