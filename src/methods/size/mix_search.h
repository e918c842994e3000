#pragma once

// The multiple-choice knapsack problem: one item of each group, for the least cost within a budget.

#include <vector>

#include "base/range.h"

namespace shardpress {

struct MixItem {
  Index bytes = 0;
  double cost = 0;
};

using MixGroups = std::vector<std::vector<MixItem>>;

/// The number of each group's item in the best mix, found exactly. If no mix fits, the smallest.
[[nodiscard]] std::vector<std::size_t> best_mix(const MixGroups& groups, Index budget);

/// The totals of the mixes on the lower convex hull of all, from the smallest to the cheapest.
[[nodiscard]] std::vector<MixItem> mix_frontier(const MixGroups& groups);

}  // namespace shardpress
