#pragma once

// Jobs that write for TensorRT-LLM or Paddle. Most are compressed to shards of our own first, which
// a last pass lays out anew. In a *direct* job that pass is all: it rounds by itself, or not at
// all.

#include "job/plan.h"

namespace shardpress {

[[nodiscard]] bool is_direct(const Job& job);

/// These two throw `InputError` if the format cannot hold what the job makes.
[[nodiscard]] Plan plan_direct_job(const Job& job, const StoredModel& model, Log& log);
/// From the plan's shards, which will then exist.
[[nodiscard]] std::shared_ptr<const Exported> plan_last_pass(const Job& job,
                                                             const StoredModel& model,
                                                             const Plan& plan);

/// Throws `InputError` at a job that TensorRT-LLM has no algorithm for.
void check_trtllm_job(const Job& job, const StoredModel& model);

}  // namespace shardpress
