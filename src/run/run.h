#pragma once

#include "base/log.h"
#include "device/backend.h"
#include "plan/serving_memory.h"
#include "report/advice.h"
#include "runtime/budget.h"

namespace shardpress {

struct RunOptions {
  bool overwrite = false;
  int threads = 1;
  BudgetRequest budget;
  std::optional<int> groups;
};

struct RunSummary {
  Path output;
  Index source_bytes;
  Index output_bytes;
  double seconds;
  /// An earlier run had done it all.
  bool was_finished = false;
  /// The module with the largest error. Only rank 0 has it.
  std::optional<Advice::Loss> worst;
  /// What the output has lost, in words; empty if that was not measured.
  std::string quality;
  Index fallbacks = 0;
  EngineVerdicts engines;
  std::optional<ServingMemory> serving;
  /// What the user must be told, a sentence each.
  std::vector<std::string> notes;
  std::vector<std::string> left_behind;
};

/// Collective. Checks a job, does what earlier runs have left of it, and publishes its output.
[[nodiscard]] RunSummary run_job(Worker worker, const JobRequest& request,
                                 const RunOptions& options, Log& log);

}  // namespace shardpress
