#pragma once

#include <optional>
#include <string>
#include <vector>
#include "engine/engine.h"
#include "forecast/time_estimate.h"
#include "plan/serving_memory.h"
#include "recipe/job.h"

namespace shardpress {

/// The machines that a job is planned for.
struct Allocation {
  int ranks = 1;
  /// The ranks on a node: by default all ranks, or eight GPUs.
  std::optional<int> ranks_per_node;
  bool has_gpus = false;
  /// A rank's threads: by default, a share of this machine's cores.
  std::optional<int> threads;
  std::optional<int> groups;
  /// Without a size, the host's memory is taken to be enough, and a GPU's to be an H100's.
  BudgetRequest budget;
  std::optional<Index> device_memory;
  /// A file for `find_rates`; may be empty.
  Path rates;
};

/// Linear layers whose names differ only in their numbers, and that are stored alike.
struct ModuleGroup {
  std::string pattern;
  std::optional<std::string> scheme;
  Index count = 0;
  Index bytes = 0;
};

struct Forecast {
  std::string method;
  /// Whether the job has an output, and data if it needs any.
  bool is_complete;
  std::vector<ModuleGroup> modules;
  Index source_bytes;
  /// The output's tensors; for a masked format, before masking.
  Index output_bytes;
  std::optional<std::vector<Index>> serving_degrees;
  ServingMemory serving;
  EngineVerdicts engines;
  std::vector<std::string> notes;

  int ranks;
  int ranks_per_node;
  int threads;
  Arrangement arrangement;
  Rates rates;
  TimeEstimate time;

  /// The fewest ranks on which it works, and what each then needs.
  struct Smallest {
    int ranks;
    Index memory;
    Index device_memory;
  };
  std::optional<Smallest> smallest;
};

/// Makes the checks of `run_job` and throws its `InputError`s, but reads no weights.
[[nodiscard]] Forecast forecast_job(JobRequest request, bool overwrite,
                                    const Allocation& allocation, Log& log);

}  // namespace shardpress
