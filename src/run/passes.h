#pragma once

// The passes besides the walk through the blocks, as far as earlier runs have not made them.

#include "methods/prune/allocation.h"
#include "output/publisher.h"
#include "plan/plan.h"
#include "resume/journal.h"

namespace shardpress {

/// Collective. Completes `method` with each layer's sparsity, under OWL or the scope `model`. That
/// comes before any layer is compressed, and the journal keeps it, so that every run of a job works
/// from the same. `survey` runs the samples through the dense model, and is called only if needed.
void decide_sparsity(const HostContext& context, const StoredModel& model,
                     const std::function<Survey()>& survey, Journal& journal, Method& method);

/// Collective. The outcomes are of all the job's shards, and the files of this run's.
[[nodiscard]] StreamedResult stream_missing(const HostContext& context, Backend& device,
                                            const StreamedJob& job, Journal& journal);

/// Collective. Writes the files that no earlier run has finished, and returns this rank's records.
[[nodiscard]] FileRecords export_missing(const HostContext& context, const Exported& exported,
                                         Journal& journal);

/// Where a job in a bitmask format first writes its shards, since masked sizes depend on the data.
[[nodiscard]] Path unmasked_folder(const Path& output);

/// Collective. Stages the masked form of each of those shards, and brings the plan's shards and
/// config up to date. Returns the records of all ranks.
[[nodiscard]] FileRecords mask_output(const HostContext& context, const Job& job,
                                      const StoredModel& model, Publisher& output, Plan& plan);

}  // namespace shardpress
