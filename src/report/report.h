#pragma once

#include <string>
#include <vector>

#include "calibrate/block_compressor.h"
#include "checkpoint/shard_writer.h"
#include "plan/plan.h"
#include "report/advice.h"

namespace shardpress {

/// What one rank did in a run.
struct RankWork {
  /// The files that it committed.
  FileRecords files;
  /// The outcomes of layers and experts, which are the same on all ranks.
  std::vector<LayerOutcome> outcomes;
  std::vector<ExpertOutcome> experts;
  PhaseClock::Times times;
  /// The peak bytes of activations that were off the rank's GPU, and that were on disk.
  Index spilled_bytes = 0;
  Index scratch_bytes = 0;
  /// The runs that came before, and the shards that they had finished.
  Index earlier_runs = 0;
  Index earlier_files = 0;
  Index replayed_blocks = 0;
  Index snapshots = 0;
  /// The seconds spent on the journal and the snapshots.
  double journal_seconds = 0;
};

/// Collective. Each rank's entry of the report, as JSON.
[[nodiscard]] std::vector<std::string> gather_accounts(Worker worker, int threads,
                                                       Index memory_budget,
                                                       const StoredModel& model,
                                                       const RankWork& work);

/// What report.json holds, but for what `Publisher::finish` adds to every command's report.
[[nodiscard]] Json make_report(Worker worker, const StoredModel& model, const Plan& plan,
                               const RankWork& work, const std::vector<std::string>& accounts,
                               double seconds);

/// The text of report.html, which loads nothing and runs nothing.
[[nodiscard]] std::string make_report_page(const Json& report, const Advice& advice,
                                           const std::string& method);

}  // namespace shardpress
