#pragma once

#include "plan/plan.h"

namespace shardpress {

/// A layer as serving engines share it out among devices.
struct Target {
  const LinearSpec* linear;
  /// The parts into which tensor parallelism splits its rows, and its columns.
  Index row_slices;
  Index column_slices;
};

[[nodiscard]] Target served_as(const LinearSpec& linear, Index devices, Index kv_heads);

/// Whether engines can look rows up in a table of this scheme: no code may span two words.
[[nodiscard]] bool suits_embedding(const Scheme& scheme);

/// Warns, or throws `InputError` if the job is strict.
void warn_or_refuse(const Job& job, const std::string& problem, const std::string& remedy,
                    Log& log);

/// Begins a plan with its method and storage: each module's quantization, the group sizes and the
/// type. Throws `InputError` if the job does not fit the model.
[[nodiscard]] Plan resolve(const Job& job, const StoredModel& model, Log& log);

}  // namespace shardpress
