#pragma once

#include "plan/plan.h"

namespace shardpress {

/// Throws `InputError` if the job would compress experts that are stored in an unknown way.
void check_experts(const Job& job, const StoredModel& model);

}  // namespace shardpress
