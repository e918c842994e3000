#pragma once

#include "checkpoint/shard_writer.h"
#include "plan/plan.h"
#include "runtime/evaluation.h"

namespace shardpress {

/// An output whose weights are staged, and whose other files are yet to be written.
struct StagedOutput {
  Path folder;
  const FileRecords& weights;
  std::map<std::string, std::string> texts;
  std::string config;
};

/// Collective. Runs the output and its source on `Plan::scored`, just as `eval` would, and returns
/// the report's entry `quality`. It makes a folder in `temp_folder`.
[[nodiscard]] Json check_quality(Worker worker, const Job& job, const Plan& plan,
                                 const StagedOutput& output, const Path& temp_folder,
                                 MemoryPools pools, Log& log);

/// Where `check_quality` opens the output as a model.
[[nodiscard]] Path folder_to_check(const Path& temp_folder);

}  // namespace shardpress
