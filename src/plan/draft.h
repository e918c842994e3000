#pragma once

// A job's model and plan before any weight is read. Where a decision is still to come, a stand-in
// of the same shape takes its place, so that all that can be refused is refused now.

#include <memory>

#include "plan/size_options.h"

namespace shardpress {

struct Draft {
  /// Opens the model. Throws `InputError`.
  Draft(const Job& asked, Log& log);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  /// Collective. Fills in `plan`, whose `resolved_job` is the job as it was asked.
  void complete(const Cluster& cluster, const Job& asked, Log& log);

  /// Null unless the job has a `target_size` whose schemes are not yet chosen.
  std::unique_ptr<const SizeOptions> sizes;
  /// With `sizes`, it has schemes that are only guessed.
  Job job;
  StoredModel model;
  Plan plan;
};

}  // namespace shardpress
