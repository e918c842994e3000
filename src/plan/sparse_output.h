#pragma once

// A job's output in a bitmask format. Its sizes depend on the weights, so the job first writes
// unmasked files, and converts those.

#include "checkpoint/shard_writer.h"
#include "plan/plan.h"
#include "stream/host_context.h"

namespace shardpress {

/// Throws `InputError` if the job's format cannot hold what the plan makes, or the job is strict.
void check_maskable(const Job& job, const StoredModel& model, const Plan& plan, Log& log);

[[nodiscard]] Path unmasked_folder(const Path& output);

/// Collective. Writes the masked form of each unmasked shard to the desk, and brings the plan's
/// shards and config up to date. Returns the records of all ranks.
[[nodiscard]] FileRecords mask_output(const HostContext& context, const Job& job,
                                      const StoredModel& model, const Path& temp_folder,
                                      Plan& plan);

}  // namespace shardpress
