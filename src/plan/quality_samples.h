#pragma once

#include "plan/plan.h"

namespace shardpress {

/// Collective. Gives a plan that has its calibration the samples in `Plan::scored`.
void plan_quality_samples(const Cluster& cluster, const Job& job, const StoredModel& model,
                          Plan& plan, Log& log);

}  // namespace shardpress
