#pragma once

// The decisions that change what a job's walk is given: its samples, its experts and its schemes.
// Each takes a pass over the model, once, and the journal keeps it.

#include "resume/journal.h"
#include "run/resources.h"

namespace shardpress {

struct Decided {
  /// The job with all that was decided.
  Job job;
  /// See `Plan`.
  std::map<std::string, std::string> findings;
  std::string size_survey;
  std::vector<std::string> notes;
};

/// Collective. `grouped` is this rank within its group. `draft` is the plan of `asked`, whose
/// `pools` these are. The journal must afterwards follow a model again.
[[nodiscard]] Decided decide(Worker grouped, const Job& asked, const Plan& draft,
                             std::map<WholePass, MemoryPools> pools, Journal& journal, Log& log);

}  // namespace shardpress
