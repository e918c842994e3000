#include "job/calibration.h"

#include <fmt/core.h>

#include <cmath>

#include "base/strings.h"
#include "forward/checks.h"

namespace shardpress {
namespace {

void check_enough_tokens(const Job& job, const Plan& plan, const Architecture& model, Log& log) {
  const Index tokens = plan.fitted_tokens();
  for (const LinearSpec* linear : model.linears()) {
    if (tokens >= linear->columns || !plan.method.solves(linear->module)) continue;
    const std::string problem =
        fmt::format("{} cannot determine the Hessian of {}, which has {} columns",
                    counted(tokens, "calibration token"), linear->module, linear->columns);
    if (plan.method.strict) {
      throw InputError(job.statistics.value_or(job.data.value_or(job.name)),
                       problem + ", and the job is strict", "calibrate on more text");
    }
    log.warn(problem +
             "; the solver will lean on its damping, and the report marks each such module");
    return;
  }
  if (tokens >= model.hidden) return;
  log.warn(fmt::format("norms and scales from only {} will not suit other text; calibrate on more",
                       counted(tokens, "calibration token")));
}

Samples samples_for(const Job& job, const StoredModel& model, Index length) {
  if (!job.data) return {.rows = std::vector(job.samples, Sample(length))};
  return read_samples({.data = job.data.value(),
                       .model = model.checkpoint().folder(),
                       .count = job.samples,
                       .length = length,
                       .seed = job.seed,
                       .vocabulary = model.architecture().vocabulary});
}

void plan_samples(const Job& job, const StoredModel& model, Index length, Plan& plan, Log& log) {
  const Samples& samples = plan.samples.emplace(samples_for(job, model, length));
  check_runnable(model, samples.rows, log);
  log.info(!job.data
               ? fmt::format("there is no data, so assuming {} of {}",
                             counted(job.samples, "sample"), counted(length, "token"))
               : fmt::format(
                     "calibrating on {} of {} with {} ({} cut to {} tokens, {} dropped as empty)",
                     samples.rows.size(), counted(samples.available, "sample"),
                     counted(plan.calibration_tokens(), "token"), samples.cut, length,
                     samples.dropped));
  if (plan.method.needs_static_scales() && samples.lack_start_token) {
    log.warn(
        "no sample begins with the model's start token, whose large activations the stored scales "
        "may then clip; give the text as JSON Lines, which puts one in every row");
  }
  if (job.held_out == 0) return;
  if (samples.rows.size() == 1) {
    throw InputError(job.data.value_or(job.name), "gives only one sample, so none can be held out",
                     "give more, or use --set calibration.held_out=0");
  }
  const auto share = static_cast<Index>(job.held_out * static_cast<double>(samples.rows.size()));
  plan.held_out = std::max<Index>(1, share);
  log.info(fmt::format("holding {} out of every fit", counted(plan.held_out, "sample")));
  if (plan.method.has_checks()) return;
  log.warn("this job has no refinement to check, so the held-out samples are wasted");
}

void check_same_data(const Job& job, const Provenance& saved, const Samples& samples) {
  if (checksum_of(samples.rows) == saved.data_checksum) return;
  Index tokens = 0;
  for (const Sample& row : samples.rows) tokens += std::ssize(row);
  const auto describe = [](Index rows, Index size) {
    return counted(rows, "sample") + " with " + counted(size, "token");
  };
  const std::string here = describe(std::ssize(samples.rows), tokens);
  const std::string there = describe(saved.samples, saved.tokens);
  throw InputError(
      job.statistics.value(),
      fmt::format("is from other data: {}, and the job takes {} from {}", there,
                  here == there ? "as many, but other tokens," : here, job.data.value().string()),
      "give the data, samples, length and seed that it was saved with, or no data");
}

}  // namespace

void plan_calibration(const Job& job, const StoredModel& model, Index length, Plan& plan,
                      Log& log) {
  if (job.statistics) {
    plan.statistics = std::make_shared<SavedStatistics>(*job.statistics, model, plan.method);
    const Provenance& saved = plan.statistics->provenance();
    if (job.data) check_same_data(job, saved, samples_for(job, model, length));
    log.info(fmt::format("using the statistics of {} in {}", counted(saved.tokens, "token"),
                         job.statistics->string()));
  } else {
    plan_samples(job, model, length, plan, log);
  }
  check_enough_tokens(job, plan, model.architecture(), log);
}

void check_unread_data(const Job& job, Plan& plan, Log& log) {
  const std::optional<Path>& unread = job.data ? job.data : job.statistics;
  if (!unread) return;
  plan.notes.push_back("this job needs no calibration, so " + unread->string() + " is not read");
  log.info(plan.notes.back());
}

}  // namespace shardpress
