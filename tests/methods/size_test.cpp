#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "methods/size/mix_search.h"

namespace shardpress {
namespace {

double cheapest_by_trying_all(const MixGroups& groups, Index budget) {
  std::vector<MixItem> totals(1);
  for (const std::vector<MixItem>& group : groups) {
    for (const MixItem before : std::exchange(totals, {})) {
      for (const MixItem item : group)
        totals.push_back({before.bytes + item.bytes, before.cost + item.cost});
    }
  }
  double least = std::numeric_limits<double>::infinity();
  for (const MixItem total : totals) {
    if (total.bytes <= budget) least = std::min(least, total.cost);
  }
  return least;
}

MixItem total_of(const MixGroups& groups, const std::vector<std::size_t>& chosen) {
  MixItem total;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    total.bytes += groups[group].at(chosen.at(group)).bytes;
    total.cost += groups[group].at(chosen.at(group)).cost;
  }
  return total;
}

TEST(MixSearch, TakesAnItemThatAGreedySearchPassesOver) {
  const MixGroups groups{{{0, 10}, {6, 3}}, {{0, 10}, {5, 5}}, {{0, 10}, {5, 5}}};
  EXPECT_EQ(best_mix(groups, 10), (std::vector<std::size_t>{0, 1, 1}));
}

TEST(MixSearch, GivesTheSmallestMixIfNoneFits) {
  const MixGroups groups{{{9, 1}, {4, 2}}, {{3, 7}, {8, 0}}};
  EXPECT_EQ(best_mix(groups, 2), (std::vector<std::size_t>{1, 0}));
}

TEST(MixSearch, FindsWhatTryingEveryMixFinds) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 300; ++round) {
    MixGroups groups(6);
    for (std::vector<MixItem>& group : groups) {
      const Index weights = 1 + static_cast<Index>(random() % 9);
      for (Index bits = 2; bits <= 5; ++bits) {
        const double cost =
            static_cast<double>(1 + random() % 40) / static_cast<double>(bits * bits);
        group.push_back({weights * bits, cost});
      }
    }
    const Index budget = total_of(groups, best_mix(groups, 0)).bytes + round / 3;
    const MixItem found = total_of(groups, best_mix(groups, budget));
    EXPECT_LE(found.bytes, budget);
    EXPECT_NEAR(found.cost, cheapest_by_trying_all(groups, budget), 1e-9);
  }
}

}  // namespace
}  // namespace shardpress
