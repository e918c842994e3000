#pragma once

// Telling whether two runs are of one job.

#include <string>
#include <vector>

#include "plan/plan.h"
#include "stream/work.h"
#include "tensors/read_ledger.h"

namespace shardpress {

/// As JSON, all that decides the output besides the source's weights and the processor. It has no
/// paths, since files may move between runs.
[[nodiscard]] std::string identity_of(const Job& job, const StoredModel& model, const Plan& plan);

/// Whether release 0.2.0, which had no key `engine`, began the job with this identity.
[[nodiscard]] bool predates_engines(const std::string& identity);

/// Lines such as "quantize.damping is 0.1, and was 0.01", or none. A key that one of the two
/// identities lacks counts as set to the behaviour from before it existed.
[[nodiscard]] std::vector<std::string> differences(const std::string& identity,
                                                   const std::string& earlier);

/// Changes whenever one of the source's files of weights is written, replaced or copied.
[[nodiscard]] std::string stamp_of(const Checkpoint& source);

/// Collective. Reads the same bytes again, and returns the tensors in which they differ.
[[nodiscard]] std::vector<std::string> changed_tensors(const HostContext& context,
                                                       const Checkpoint& source,
                                                       const Reads& reads);

}  // namespace shardpress
