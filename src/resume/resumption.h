#pragma once

// What a run makes of the work that it finds in its output folder.

#include "output/publisher.h"
#include "plan/plan.h"
#include "resume/history.h"

namespace shardpress {

/// Whether the folder holds a whole output that can say what job it is of.
[[nodiscard]] bool holds_known_output(const Path& folder);

/// Not collective. Throws `InputError` if another job's work would be lost without leave, and says
/// `why` it is of no use.
void check_work_may_go(const Path& folder, bool overwrite, const std::string& why);

/// The files of the job's source and data, none of which its output may replace.
[[nodiscard]] std::vector<Path> input_files_of(const Job& job, const StoredModel& model,
                                               const Plan& plan);

/// Not collective. Makes the refusals of `Resumption`, as far as they need no weights.
void check_earlier_runs(const Job& job, const StoredModel& model, const Plan& plan, bool overwrite,
                        Log& log);

/// Compares a job with the work in its output folder. All methods are collective.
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
  /// cleared, or refused with an `InputError`.
  [[nodiscard]] History take_over(Publisher& output, const Path& shards) const;
  /// Another release may have planned other files for the same job. `take_over` sees to that,
  /// unless the files follow from a survey.
  void drop_unplanned(History& history, const Path& shards) const;

 private:
  /// Why the work is of no use; empty if it is of this job, data and source.
  [[nodiscard]] std::string what_differs(const History& history,
                                         const std::vector<Path>& files) const;
  [[nodiscard]] std::string what_is_damaged() const;
  void drop_damaged(History& history, const Path& shards) const;

  const HostContext& context_;
  const Job& job_;
  const StoredModel& model_;
  const Plan& plan_;
  bool overwrite_;
  StartRecord start_;
};

/// Collective. `read_job`, except that a job which release 0.2.0 began or finished in the output
/// folder keeps that release's meaning, so that its work is still of use. Throws `InputError`.
[[nodiscard]] Job read_job_for_output(const HostContext& context, const JobRequest& request,
                                      bool overwrite);

}  // namespace shardpress
