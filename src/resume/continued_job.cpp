#include "resume/continued_job.h"

#include "plan/resolve.h"
#include "resume/identity.h"
#include "resume/journal.h"
#include "resume/resumption.h"

namespace shardpress {
namespace {

// Collective. Whether the job would take the unfinished work over.
bool would_resume(const HostContext& context, const Job& job) {
  const Cluster& cluster = context.cluster;
  Log silent(false);
  try {
    const StoredModel model = cluster.agreed([&] { return open_source(job, silent); });
    const Plan plan = cluster.agreed([&] { return make_plan(job, model, silent); });
    return Resumption({cluster, context.threads, silent}, job, model, plan, "", true)
        .would_resume();
  } catch (const AgreedError& error) {
    if (error.code() != ExitCode::kBadInput) throw;
    return false;  // The job in today's meaning gets its own verdict.
  }
}

}  // namespace

Job read_job_for_output(const HostContext& context, const JobRequest& request, bool overwrite) {
  const Cluster& cluster = context.cluster;
  Job job = cluster.agreed([&] { return read_job(request); });
  const std::string finding = cluster.from_root(cluster.agreed([&]() -> std::string {
    if (!cluster.is_root() || job.output.empty()) return "";
    const bool is_finished = !overwrite && holds_known_output(job.output);
    const History history = read_history(
        Cluster(), is_finished ? std::vector{kept_journal(job.output)} : journal_files(job.output),
        WithReads::kNo);
    const bool counts =
        history.start && !history.is_of_later_release() && (is_finished || history.has_work());
    return counts ? history.start->identity : "";
  }));
  if (finding.empty() || !predates_engines(finding)) return job;

  JobRequest earlier = request;
  earlier.is_continued = true;
  Job continued = cluster.agreed([&] { return read_job(earlier); });
  // Without --overwrite, a job that turns out to be another is refused. With it, that job would
  // start from the beginning, and must then have today's meaning.
  return !overwrite || would_resume(context, continued) ? continued : job;
}

}  // namespace shardpress
