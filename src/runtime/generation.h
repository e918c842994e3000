#pragma once

// The model writes calibration samples of its own.

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/budget.h"

namespace shardpress {

struct Generation {
  Index samples = 0;
  Index length = 0;
  TokenId start = 0;
  std::uint64_t seed = 0;
};

/// Throws an `InputError` if the model has a part that cannot run a token at a time.
void check_generation(const StoredModel& model, const Generation& generation);

/// Collective, in one group. Draws each sample from the model's own distribution, after the start
/// token. All samples advance together, and each step reads all weights, a block at a time.
[[nodiscard]] std::vector<Sample> generate(Worker worker, const StoredModel& model,
                                           const Generation& generation, MemoryPools& pools,
                                           const std::function<void(Index position)>& step_done);

[[nodiscard]] PassCost generation_cost(const RankPosition& position, const StoredModel& model,
                                       const Generation& generation, WaveShape wave);

}  // namespace shardpress
