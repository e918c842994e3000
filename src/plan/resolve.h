#pragma once

#include "base/log.h"
#include "checkpoint/stored_model.h"
#include "recipe/job.h"

namespace shardpress {

/// A job's choices, settled for one model.
struct Resolution {
  Method method;
  /// How the shards store quantized layers; never `kAuto`.
  Storage storage;
};

/// The model that a job compresses: its weights alone, in the type that the output will have.
[[nodiscard]] StoredModel open_source(const Job& job, Log& log);

/// Settles each module's quantization, the group sizes, the type and the format from headers and
/// config alone. Throws `InputError` if the job does not fit the model.
[[nodiscard]] Resolution resolve(const Job& job, const StoredModel& model, Log& log);

}  // namespace shardpress
