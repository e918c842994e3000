#pragma once

#include "engine/verdict.h"
#include "plan/plan.h"

namespace shardpress {

/// The probes and the sweep's jobs that the planned output is like. Their names are those of
/// scripts/loaders/probes.py and sweep_jobs.py.
[[nodiscard]] OutputTraits traits_of(const Job& job, const StoredModel& model, const Plan& plan);

}  // namespace shardpress
