#include "runtime/prediction.h"

#include <cmath>

namespace shardpress {

Prediction merge_tiles(const std::vector<LogitSummary>& summaries, Index token, Index tokens) {
  const LogitSummary* top = &summaries[token];
  for (Index i = token; i < std::ssize(summaries); i += tokens) {
    if (summaries[i].largest > top->largest) top = &summaries[i];
  }
  double mass = 0;
  Prediction prediction{.best = top->best};
  for (Index i = token; i < std::ssize(summaries); i += tokens) {
    const double weight = std::exp(static_cast<double>(summaries[i].largest) - top->largest);
    mass += weight * summaries[i].mass;
    prediction.mean_gap += weight * summaries[i].weighted_gap;
    prediction.target_logit += summaries[i].target;
  }
  prediction.log_mass = top->largest + std::log(mass);
  prediction.mean_gap /= mass;
  return prediction;
}

SummaryBytes::SummaryBytes(const Load& load) {
  const Partition vocabulary = load.sharding.vocabulary();
  const Index per_tile = load.widest * static_cast<Index>(sizeof(LogitSummary));
  device = (ceil_div(load.own(vocabulary), vocabulary.tile()) + 1) * per_tile;
  host = 3 * vocabulary.tiles() * per_tile;
}

}  // namespace shardpress
