#pragma once

#include "job/plan.h"

namespace shardpress {

/// Gives a plan its samples, or its saved statistics. Throws `InputError`.
void plan_calibration(const Job& job, const StoredModel& model, Index length, Plan& plan, Log& log);

/// For a job that needs no calibration, and may name data all the same.
void check_unread_data(const Job& job, Plan& plan, Log& log);

}  // namespace shardpress
