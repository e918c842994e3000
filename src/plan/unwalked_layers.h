#pragma once

// What calibration does not run.

#include "plan/plan.h"

namespace shardpress {

/// The method for the layers that stream: all, or those outside the blocks that are walked, such as
/// a prediction layer's. Nothing if there are none.
[[nodiscard]] std::optional<Method> streamed_method(const StoredModel& model, const Method& method);

/// Throws `InputError` unless those can be compressed without data, and all others can be run.
void check_walkable(const Job& job, const StoredModel& model, const Method& method, Log& log);

}  // namespace shardpress
