#pragma once

// Jobs whose format has a last pass, which lays out the job's shards anew or reads the source.

#include "plan/plan.h"

namespace shardpress {

/// `plan_shards` is called if the pass reads shards. Throws `InputError` if the job's format cannot
/// hold what the job makes.
[[nodiscard]] Plan plan_with_last_pass(const Job& job, const StoredModel& model,
                                       const std::function<Plan()>& plan_shards, Log& log);

}  // namespace shardpress
