#pragma once

#include "checkpoint/stored_model.h"
#include "recipe/job.h"

namespace shardpress {

/// Gives each layer of a GGUF job its type, by further overrides in `method`, or leaves it dense if
/// no type fits. Throws `InputError` at a scheme that the format or the layer cannot have.
void choose_gguf_types(const Job& job, const StoredModel& model, Method& method, Log& log);

}  // namespace shardpress
