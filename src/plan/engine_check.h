#pragma once

#include "engine/verdict.h"
#include "plan/declaration.h"

namespace shardpress {

/// The probes and the sweep's jobs that the planned output is like. Their names are those of
/// scripts/loaders/probes.py and sweep_jobs.py.
[[nodiscard]] OutputTraits traits_of(const Job& job, const StoredModel& model, const Plan& plan);

/// What each engine does with the planned output, whose config is made. Throws `InputError` if the
/// job's `engine` rules that out, and names a way that works.
[[nodiscard]] EngineVerdicts check_engines(const Job& job, const StoredModel& model,
                                           const Plan& plan, const Declaration& declaration,
                                           Log& log);

/// A sentence for each engine that matters to the job and is not known to load its output.
[[nodiscard]] std::vector<std::string> explain_engines(const Job& job,
                                                       const EngineVerdicts& verdicts);

/// Whether the job could write `other` in place of `plan`, and lose no engine that it answers to.
[[nodiscard]] bool loads_as_well(const Job& job, const StoredModel& model, const Plan& plan,
                                 const Plan& other);

/// What the engines that a job answers to would do with its model under other methods.
class EngineTrials {
 public:
  EngineTrials(const Job& job, const StoredModel& model, const Plan& plan);

  /// Whether no engine does worse with `method` than with `usual`, or than `tolerated`.
  [[nodiscard]] bool allow(const Method& method, const Method& usual,
                           Loading tolerated = Loading::kLoads) const;

  /// Why a job with this method would be refused; nothing if it would not.
  [[nodiscard]] std::optional<std::string> objection(const Method& method) const;

 private:
  const Job& job_;
  const StoredModel& model_;
  Declaration declaration_;
};

/// The engine to serve an output with, unless none would.
[[nodiscard]] std::optional<Engine> serving_engine(const Job& job, const EngineVerdicts& verdicts);

/// `check_engines` for a format with a last pass.
[[nodiscard]] EngineVerdicts check_last_pass_engines(const Job& job, const Exported& exported);

}  // namespace shardpress
