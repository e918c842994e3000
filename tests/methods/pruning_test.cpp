#include "methods/prune/pruning.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/worker_test.h"

namespace shardpress {
namespace {

using Values = std::vector<float>;

class Prune : public WorkerTest {
 protected:
  Values pruned(const Values& weights, Index columns, const Pruning& pruning,
                const std::vector<FeatureStatistic>& inputs = {}) {
    const Buffer values(device, weights);
    prune(worker, pruning, inputs, dense_view(values, values.size() / columns, columns));
    return values.download();
  }
};

// Zeroes the `count` smallest magnitudes of every `period` weights, by a stable sort.
Values sorted_away(Values weights, Index period, Index count) {
  for (Index begin = 0; begin < std::ssize(weights); begin += period) {
    std::vector<Index> order(period);
    std::iota(order.begin(), order.end(), begin);
    std::ranges::stable_sort(order, {}, [&](Index i) { return std::abs(weights[i]); });
    for (Index i = 0; i < count; ++i) weights[order[i]] = 0;
  }
  return weights;
}

TEST_F(Prune, EveryScopeMatchesAStableSortWithAndWithoutTies) {
  for (const float steps : {3.0F, 1e6F}) {
    Values weights = random_values(Index{37} * 100);
    for (float& weight : weights) weight = std::round(weight * steps) / steps;
    Pruning pruning{.rule = Pruning::Rule::kMagnitude, .sparsity = 0.29};
    // In doubles, 100 * 0.29 is just under 29.
    EXPECT_EQ(pruned(weights, 100, pruning), sorted_away(weights, 100, 28));
    pruning = {
        .rule = Pruning::Rule::kMagnitude, .sparsity = 0.5, .scope = Pruning::Scope::kMatrix};
    EXPECT_EQ(pruned(weights, 100, pruning), sorted_away(weights, 3700, 1850));
    pruning.sparsity = 0;
    EXPECT_EQ(pruned(weights, 100, pruning), weights);
    pruning = {.rule = Pruning::Rule::kMagnitude, .pattern = SparsityPattern{2, 5}};
    EXPECT_EQ(pruned(weights, 100, pruning), sorted_away(weights, 5, 3));
  }
}

TEST_F(Prune, WandaWeightsByTheNormOrItsSquare) {
  // Norms 1 and 2 give scores 3 and 2; their squares give 3 and 4.
  const std::vector<FeatureStatistic> inputs{{.squares = 1}, {.squares = 4}};
  EXPECT_EQ(pruned({-3, 1}, 2, {}, inputs), (Values{-3, 0}));
  EXPECT_EQ(pruned({-3, 1}, 2, {.squared_norms = true}, inputs), (Values{0, 1}));
}

}  // namespace
}  // namespace shardpress
