#pragma once

#include "base/log.h"
#include "device/backend.h"
#include "forward/budget.h"
#include "job/job.h"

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
};

/// Collective. Checks a job, runs it and publishes its output.
[[nodiscard]] RunSummary run_job(Worker worker, const JobRequest& request,
                                 const RunOptions& options, Log& log);

}  // namespace shardpress
