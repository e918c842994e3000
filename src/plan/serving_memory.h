#pragma once

#include <optional>
#include <string>

#include "plan/plan.h"
#include "plan/serving_cache.h"

namespace shardpress {

/// What serving an output takes of its cards' memory.
struct ServingMemory {
  ServingMemory(const Job& job, const StoredModel& model, const Plan& plan);

  /// "2.1 GB of weights on each of 4 cards".
  [[nodiscard]] std::string describe_weights() const;
  /// "23.0 kB a token". Requires `cache`.
  [[nodiscard]] std::string describe_cache() const;

  /// The job's `serve_tp`.
  Index cards;
  Index card_bytes = 0;
  /// Absent for a model that has no description.
  std::optional<ServingCache> cache;
};

}  // namespace shardpress
