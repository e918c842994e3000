#pragma once

// Whether a quantization suits the layers that it is given.

#include <vector>

#include "base/log.h"
#include "models/architecture.h"
#include "recipe/job.h"

namespace shardpress {

struct Target {
  const LinearSpec* linear;
  /// The parts into which tensor parallelism splits its rows, and its columns.
  Index row_slices;
  Index column_slices;
};

[[nodiscard]] Target served_as(const LinearSpec& linear, Index devices, Index kv_heads);

/// Settles the group size. Throws `InputError`, with a setting that works, if none that the job
/// allows divides every target's columns.
void choose_group_size(const Job& job, const std::vector<Target>& targets,
                       Quantization& quantization, Log& log);

/// Warns, or throws `InputError` if the job is strict.
void warn_or_refuse(const Job& job, const std::string& problem, const std::string& remedy,
                    Log& log);

}  // namespace shardpress
