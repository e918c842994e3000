#include "plan/quality_samples.h"

#include <fmt/format.h>

#include <set>

#include "data/samples/shared_samples.h"
#include "runtime/batch.h"
#include "runtime/checks.h"
#include "runtime/packing.h"

namespace shardpress {
namespace {

Index scored_length(const Job& job, const StoredModel& model) {
  return std::max<Index>(2, job.length.value_or(default_sample_length(model.architecture())));
}

// The data may be the calibration's own, so windows that equal one of its samples are passed over.
Samples read_unseen(const Job& job, const QualityCheck& check, const StoredModel& model,
                    const Plan& plan, Log& log) {
  const std::span calibrated = plan.calibration_rows();
  const std::set<Sample> seen(calibrated.begin(), calibrated.end());
  Samples samples = read_samples({.data = check.data.value(),
                                  .model = model.source().checkpoint().folder(),
                                  .purpose = Purpose::kEvaluation,
                                  .count = check.samples + std::ssize(calibrated),
                                  .length = scored_length(job, model),
                                  .vocabulary = model.architecture().vocabulary,
                                  .starts_every_window = model.architecture().needs_start_token,
                                  .log = &log});
  std::erase_if(samples.rows, [&](const Sample& row) { return seen.contains(row); });
  if (samples.rows.empty()) {
    throw InputError(
        check.data.value(), "has only samples that the job is calibrated on",
        "give --eval other data; or leave it out, and use --set calibration.held_out=0.125");
  }
  samples.rows.resize(std::min(std::ssize(samples.rows), check.samples));
  return samples;
}

std::vector<Sample> held_out_rows(const Plan& plan) {
  const std::span rows = plan.calibration_rows();
  std::vector<Sample> held;
  for (Index i = 0; i < std::ssize(rows); ++i) {
    if (is_among_spread(i, std::ssize(rows), plan.held_out) && rows[i].size() > 1)
      held.push_back(rows[i]);
  }
  return held;
}

// Whether there is anything to measure. Throws `InputError` if not, and the job has asked.
bool can_measure(const Job& job, const QualityCheck& check, const StoredModel& model,
                 const Plan& plan) {
  std::optional<Complaint> lack;
  if (job.format->has_last_pass() && !job.writes_blocks()) {
    lack = {fmt::format("the format {} cannot be run", job.format->name), "remove it"};
  } else if (!predicts_tokens(model.checkpoint().config())) {
    lack = {"the model predicts no tokens", "remove it"};
  } else if (!check.data && plan.held_out == 0) {
    lack = {"it has no data, and no samples are held out", "add --eval FILE"};
  }
  if (lack && check.is_asked)
    throw InputError(job.name, "asks for 'eval', but " + lack->cause, lack->remedy);
  return !lack;
}

}  // namespace

void plan_quality_samples(const Cluster& cluster, const Job& job, const StoredModel& model,
                          Plan& plan, Log& log) {
  const std::optional<QualityCheck>& check = job.quality_check;
  if (!check || !cluster.agreed([&] { return can_measure(job, *check, model, plan); })) return;
  if (!check->data && job.data.empty()) {
    plan.scored_lengths.assign(plan.held_out, scored_length(job, model));
    return;
  }
  if (!check->data) {
    plan.scored = held_out_rows(plan);
  } else if (job.known_scored) {
    plan.scored = *job.known_scored;
  } else {
    plan.scored =
        read_on_root(cluster, [&] { return read_unseen(job, *check, model, plan, log); }).rows;
    cluster.together([&] { check_runnable(model, plan.scored, log); });
  }
  plan.scored_lengths = lengths_of(plan.scored);
}

}  // namespace shardpress
