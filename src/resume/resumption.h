#pragma once

// What a run makes of the work that it finds in its output folder.

#include "output/output_folder.h"
#include "plan/plan.h"
#include "resume/history.h"

namespace shardpress {

/// Whether the folder holds a whole output that can say what job it is of.
[[nodiscard]] bool holds_known_output(const Path& folder);

/// Not collective. Throws `InputError` if another job's work would be lost without leave, and says
/// `why` it is of no use.
void check_work_may_go(const Path& folder, bool overwrite, const std::string& why);

/// Not collective. Throws `InputError` if replacing the output would change one of the job's
/// inputs.
void check_inputs_are_spared(const Job& job, const StoredModel& model, const Plan& plan);

/// Not collective. The refusals below, as far as they need no weights.
void check_earlier_runs(const Job& job, const StoredModel& model, const Plan& plan, bool overwrite,
                        Log& log);

/// Everything is collective.
class Resumption {
 public:
  Resumption(const HostContext& context, const Job& job, const StoredModel& model, const Plan& plan,
             const std::string& processor, bool overwrite);

  [[nodiscard]] const StartRecord& start() const { return start_; }

  /// Whether the folder holds this job's output, intact. Throws `InputError` if it holds another,
  /// which may not be replaced.
  [[nodiscard]] bool is_finished() const;

  /// Whether the folder's unfinished work is of this job, data and source.
  [[nodiscard]] bool would_resume() const;

  /// The unfinished work that is of this job and intact, with shards in `shards`. Any other is
  /// cleared, or refused with an `InputError`. `output` is set on rank 0.
  [[nodiscard]] History take_over(std::optional<OutputFolder>& output, const Path& shards) const;

 private:
  /// Empty if the work is of this job, data and source.
  [[nodiscard]] std::string what_differs(const History& history,
                                         const std::vector<Path>& files) const;
  [[nodiscard]] std::string what_is_damaged() const;
  void drop_damaged(History& history, const Path& shards) const;
  /// Another release may have planned other files for the same job.
  void drop_unplanned(History& history, const Path& shards) const;

  const HostContext& context_;
  const Job& job_;
  const StoredModel& model_;
  const Plan& plan_;
  bool overwrite_;
  StartRecord start_;
};

}  // namespace shardpress
