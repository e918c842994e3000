#pragma once

// The passes besides the walk through the blocks, as far as earlier runs have not made them.

#include <functional>

#include "resume/journal.h"
#include "tensors/exported.h"

namespace shardpress {

/// Collective. `allocate` fills in `method.allocated`, unless the journal has that.
void allocate_once(Journal& journal, Method& method, Log& log,
                   const std::function<void()>& allocate);

/// Collective. The outcomes are of all the job's shards, and the files of this run's.
[[nodiscard]] StreamedResult stream_missing(const HostContext& context, Backend& device,
                                            const StreamedJob& job, Journal& journal);

/// Collective. Writes the files that no earlier run has finished, and returns this rank's records.
[[nodiscard]] FileRecords export_missing(const HostContext& context, const Exported& exported,
                                         Journal& journal);

}  // namespace shardpress
