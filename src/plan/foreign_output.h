#pragma once

// Jobs that write for TensorRT-LLM or Paddle. Most are compressed to shards of our own first, which
// a last pass lays out anew. In a *direct* job that pass is all: it rounds by itself, or not at
// all.

#include "plan/plan.h"

namespace shardpress {

/// Requires a job with a `layout`. `plan_shards` gives the plan of a job that is not direct. Throws
/// `InputError` if the format cannot hold what the job makes.
[[nodiscard]] Plan plan_foreign_job(const Job& job, const StoredModel& model,
                                    const std::function<Plan()>& plan_shards, Log& log);

/// The start of the command that takes such an output, up to its folder.
[[nodiscard]] std::string_view foreign_serving_command(const Job& job);

}  // namespace shardpress
