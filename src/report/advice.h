#pragma once

// What a user may want to do after a run.

#include "methods/outcome.h"
#include "plan/plan.h"

namespace shardpress {

struct Advice {
  struct Command {
    std::string purpose;
    std::string line;
  };
  struct Loss {
    std::string module;
    double error = 0;
  };

  /// The base name of the output folder.
  std::string name;
  /// The report's key for the error that the run measured; empty if it measured none.
  std::string error_key;
  /// The worst of each set of layers that must be treated alike, worst first.
  std::vector<Loss> worst;
  /// The worst expert, which is listed apart since loaders read all experts in one way.
  Loss worst_expert;
  /// "overrides" or "ignore", and the JSON of an entry for it that spares those sets. Both are
  /// empty if there is none.
  std::string job_key;
  std::string entry;
  std::vector<Command> commands;
};

/// The command that serves the output, which is a word of the shell. A format with a command of its
/// own needs no engine; for another, it is then empty.
[[nodiscard]] std::string serving_command(const Job& job, const Plan& plan,
                                          const std::string& output, std::optional<Engine> engine);

[[nodiscard]] Advice advise(const Job& job, const StoredModel& source, const Plan& plan,
                            const std::vector<LayerOutcome>& outcomes, Worker worker);

}  // namespace shardpress
