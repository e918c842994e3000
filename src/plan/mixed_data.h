#pragma once

// A job's samples, from all its files and from the model itself.

#include "recipe/job.h"
#include "runtime/generation.h"

namespace shardpress {

/// The samples that the job takes from its files.
[[nodiscard]] Index count_read_samples(const Job& job);

/// Reads each file's share of those, one file after the other. Throws `InputError`.
[[nodiscard]] Samples read_mixed_data(const Job& job, const StoredModel& model, Index length,
                                      Log& log);

/// What the model must write, to have its share beside so many tokens that were read. Throws
/// `InputError` if it cannot.
[[nodiscard]] Generation plan_generation(const Job& job, const StoredModel& model, Index length,
                                         Index read_tokens);

}  // namespace shardpress
