#pragma once

#include <string>
#include <vector>

#include "base/private_names.h"
#include "calibrate/block_compressor.h"
#include "checkpoint/shard_writer.h"
#include "plan/plan.h"

namespace shardpress {

/// What one rank did in a run.
struct RankWork {
  /// The files that it committed.
  FileRecords files;
  /// These two are the same on all ranks.
  std::vector<LayerOutcome> outcomes;
  std::vector<ExpertOutcome> experts;
  PhaseClock::Times times;
  /// The most activations that were off its GPU, and that were on disk.
  Index spilled_bytes = 0;
  Index scratch_bytes = 0;
  /// The runs that came before, and the shards that they had finished.
  Index earlier_runs = 0;
  Index earlier_files = 0;
  Index replayed_blocks = 0;
  Index snapshots = 0;
  /// On the journal and the snapshots.
  double journal_seconds = 0;
};

/// Collective. Each rank's entry of the report, as JSON.
[[nodiscard]] std::vector<std::string> gather_accounts(Worker worker, int threads,
                                                       Index memory_budget,
                                                       const StoredModel& model,
                                                       const RankWork& work);

/// Conceals the names in those parts of a report that may have any.
void conceal_in_report(Json& report, const PrivateNames& names);

/// What report.json holds, before that.
[[nodiscard]] Json make_report(Worker worker, const StoredModel& model, const Plan& plan,
                               const RankWork& work, const std::vector<std::string>& accounts,
                               const std::vector<std::string>& warnings, double seconds);

}  // namespace shardpress
