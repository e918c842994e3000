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
  Index samples = 0;
  double perplexity = 0;
  /// Standard errors take the tokens to be independent, as llama.cpp's do.
  double perplexity_error = 0;

  struct Comparison {
    double reference_perplexity;
    /// KL(reference || model), in nats.
    double kl;
    double kl_error;
    /// The 99th percentile of the tokens' KL.
    double kl_p99;
    double top1_agreement;
  };
  std::optional<Comparison> comparison;
};

/// A model, and then any reference model, which must have the same vocabulary size.
using ScoredModels = std::vector<const StoredModel*>;

/// What `evaluate` takes of a rank, for samples of these lengths. The memory for activations
/// depends on neither the depth nor the number of samples.
[[nodiscard]] PassCost evaluation_cost(const RankPosition& position, const ScoredModels& models,
                                       std::span<const Index> lengths, WaveShape wave);

/// Collective. The pools of an evaluation that has the ranks to itself.
[[nodiscard]] MemoryPools plan_evaluation(Worker worker, const ScoredModels& models,
                                          std::span<const Sample> samples,
                                          const BudgetRequest& request, Log& log);

/// Collective.
[[nodiscard]] Scores evaluate(Worker worker, const ScoredModels& models,
                              std::span<const Sample> samples, MemoryPools pools, Log& log);

}  // namespace shardpress
