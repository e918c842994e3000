#include "plan/draft.h"

#include <nlohmann/json.hpp>

#include "plan/size_choice.h"
#include "plan/source.h"
#include "runtime/checks.h"

namespace shardpress {

namespace {

Job with_guessed_schemes(const Job& asked, const SizeOptions& sizes) {
  const std::optional<Path>& file = asked.survey_file;
  if (!file) return guess_size(asked, sizes);
  return choose_size(asked, sizes, read_costs(sizes, read_kept_survey(*file).at("costs"), *file))
      .job;
}

}  // namespace

Draft::Draft(const Job& asked, Log& log)
    : sizes(asked.document->contains("target_size") ? std::make_unique<SizeOptions>(asked)
                                                    : nullptr),
      job(sizes ? with_guessed_schemes(asked, *sizes) : asked),
      model(open_source(job, log)) {}

void Draft::complete(const Cluster& cluster, const Job& asked, Log& log) {
  plan = make_plan(cluster, job, model, log);
  if (!sizes) return;
  plan.resolved_job = write_resolved_job(
      asked, asked.method, asked.length.value_or(default_sample_length(model.architecture())));
}

}  // namespace shardpress
