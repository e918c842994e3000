#include "resume/block_steps.h"

#include <utility>

namespace shardpress {

std::vector<BlockStep> plan_steps(const std::vector<bool>& is_finished, bool has_samples,
                                  std::optional<Index> snapshot) {
  std::vector<BlockStep> steps;
  Index next = 0;
  for (Index block = 0; block < std::ssize(is_finished); ++block) {
    if (is_finished[block]) continue;
    bool restores = has_samples && snapshot && *snapshot > next && *snapshot <= block;
    if (restores) next = *snapshot;
    if (!has_samples) next = block;
    for (; next <= block; ++next)
      steps.push_back({next, next < block, std::exchange(restores, false)});
  }
  return steps;
}

}  // namespace shardpress
