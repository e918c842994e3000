#pragma once

#include "checkpoint/stored_model.h"
#include "recipe/job.h"

namespace shardpress {

/// Throws `InputError` unless Model Optimizer's layout can hold all that `method` makes.
void check_modelopt_job(const Job& job, const Inventory& model, const Method& method);

}  // namespace shardpress
