#pragma once

#include <vector>

#include "data/samples/samples.h"
#include "device/kernels/statistics.h"
#include "runtime/cost.h"

namespace shardpress {

/// One token's distribution.
struct Prediction {
  double log_mass = 0;
  double target_logit = 0;
  /// The expectation of (logit - the other model's logit).
  double mean_gap = 0;
  TokenId best = 0;

  [[nodiscard]] double loss() const { return log_mass - target_logit; }
  /// KL(this || other), if the gaps were taken against `other`.
  [[nodiscard]] double divergence_from(const Prediction& other) const {
    return mean_gap - log_mass + other.log_mass;
  }
};

/// Puts a token's distribution together from all tiles' summaries, [tiles, tokens], in order.
[[nodiscard]] Prediction merge_tiles(const std::vector<LogitSummary>& summaries, Index token,
                                     Index tokens);

/// The bytes that one head's summaries of a batch take on the back end, and on the host while they
/// are gathered and put together.
struct SummaryBytes {
  explicit SummaryBytes(const Load& load);
  Index device;
  Index host;
};

}  // namespace shardpress
