#pragma once

#include "plan/plan.h"

namespace shardpress {

/// Throws `InputError` if the job's bitmask format cannot hold what the plan makes, or the job is
/// strict.
void check_maskable(const Job& job, const StoredModel& model, const Plan& plan, Log& log);

}  // namespace shardpress
