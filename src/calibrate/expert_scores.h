#pragma once

// How much each routed expert adds to the residual stream, as in REAP (Lasby et al., 2025).

#include <map>
#include <string>
#include <vector>

#include "runtime/budget.h"

namespace shardpress {

struct ExpertUse {
  /// The sum, over the tokens that go to it, of the routing weight times the norm of its output.
  double contribution = 0;
  Index tokens = 0;
};

/// Collective. Runs the dense model on the batches of all groups, and returns the use of each
/// expert, by the name of its block. Held-out samples do not count.
[[nodiscard]] std::map<std::string, std::vector<ExpertUse>> measure_experts(
    Worker worker, const StoredModel& model, const CalibrationBatches& batches, MemoryPools& pools,
    Log& log);

[[nodiscard]] PassCost measuring_experts_cost(const RankPosition& position,
                                              const StoredModel& model,
                                              const CalibrationBatches& batches, WaveShape wave);

}  // namespace shardpress
