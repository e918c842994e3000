#pragma once

#include "plan/plan.h"
#include "runtime/batch.h"

namespace shardpress {

/// Collective. Gives a plan its samples, or its saved statistics.
void plan_calibration(const Cluster& cluster, const Job& job, const StoredModel& model,
                      Index length, Plan& plan, Log& log);

/// The samples as the model runs them. For a job that is planned without data, the batches have
/// only their sizes.
[[nodiscard]] CalibrationBatches make_calibration_batches(const Job& job, const StoredModel& model,
                                                          const Plan& plan, Index batch_tokens);

/// How many of the fitted tokens differ, in themselves or in the few before them, since a repeated
/// passage tells nothing new. It stops counting once any layer has plenty.
[[nodiscard]] Index count_distinct_tokens(const Plan& plan, const Architecture& model);

/// Throws `InputError` if a job that needs no calibration names data all the same, unless the job
/// is a recipe or an output's record.
void check_unread_data(const Job& job, Plan& plan, Log& log);

/// The method for the layers that stream: all, or those outside the blocks that are walked, such as
/// a prediction layer's. Nothing if there are none.
[[nodiscard]] std::optional<Method> streamed_method(const StoredModel& model, const Method& method);

/// Throws `InputError` unless each layer can be calibrated, or else compressed without data.
void check_walkable(const Job& job, const StoredModel& model, const Method& method, Log& log);

}  // namespace shardpress
