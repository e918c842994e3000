#pragma once

#include <optional>
#include <span>

#include "base/log.h"
#include "checkpoint/stored_model.h"
#include "data/samples/samples.h"
#include "device/backend.h"
#include "runtime/budget.h"

namespace shardpress {

/// Means over every token that follows another in its sample.
struct Scores {
  Index tokens = 0;
  double perplexity = 0;

  struct Comparison {
    double reference_perplexity;
    /// KL(reference || model), in nats.
    double kl;
    double top1_agreement;
  };
  std::optional<Comparison> comparison;
};

/// Collective. `reference` may be null; it must have the model's vocabulary size. Memory depends on
/// neither the depth nor the number of samples.
[[nodiscard]] Scores evaluate(Worker worker, const StoredModel& model, const StoredModel* reference,
                              std::span<const Sample> samples, const BudgetRequest& request,
                              Log& log);

}  // namespace shardpress
