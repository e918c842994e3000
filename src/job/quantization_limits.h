#pragma once

// Whether a quantization suits the layers that it is given, and the loaders that will read them.

#include <vector>

#include "arch/architecture.h"
#include "base/log.h"
#include "job/job.h"

namespace shardpress {

struct Target {
  const LinearSpec* linear;
  /// The parts into which serving splits its rows, and its columns.
  Index row_slices;
  Index column_slices;
};

/// Settles the group size. Throws `InputError`, with a setting that works, if none that the job
/// allows divides every target's columns.
void choose_group_size(const Job& job, const std::vector<Target>& targets,
                       Quantization& quantization, Log& log);

/// Warns, or throws `InputError` if the job is strict.
void warn_or_refuse(const Job& job, const std::string& problem, const std::string& remedy,
                    Log& log);

/// Warns of what a loader is known to refuse or misread. A strict job throws `InputError` instead.
void check_loader_limits(const Job& job, const std::vector<Target>& targets, const Scheme& scheme,
                         FloatType type, Log& log);

}  // namespace shardpress
