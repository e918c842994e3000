#pragma once

// What calibration does not run.

#include "plan/plan.h"

namespace shardpress {

/// The method for the layers that stream: all, or those outside the blocks that are walked, such as
/// a prediction layer's. Nothing if there are none.
[[nodiscard]] std::optional<Method> streamed_method(const StoredModel& model, const Method& method);

/// Throws `InputError` unless each layer can be calibrated, or else compressed without data.
void check_walkable(const Job& job, const StoredModel& model, const Method& method, Log& log);

}  // namespace shardpress
