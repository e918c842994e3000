#include "tensors/shard_plan.h"

#include <gtest/gtest.h>

namespace shardpress {
namespace {

PlannedTensor tensor(const std::string& name, DType dtype, Index size) {
  return {{name, dtype, {size}}, Origin::kCopied};
}

TEST(ShardPlan, CutsAtTheLimitAndBetweenSetsAndPutsWideTypesFirst) {
  const std::vector<ShardGroup> groups = plan_shards(
      {{tensor("c", kI8, 500), tensor("b", kF32, 10), tensor("a", kI8, 60)}, {tensor("d", kI8, 1)}},
      100);
  std::vector<std::string> layout;
  for (const ShardGroup& group : groups) {
    for (const PlannedShard& shard : group) {
      layout.push_back(shard.name + " ");
      for (const PlannedTensor& each : shard.tensors) layout.back() += each.name;
    }
  }
  EXPECT_EQ(layout, (std::vector<std::string>{"model-00001-of-00003.safetensors ba",
                                              "model-00002-of-00003.safetensors c",
                                              "model-00003-of-00003.safetensors d"}));
}

TEST(ShardPlan, KeepsAWholeInOneFileWithItsLargestPartFirst) {
  const auto part = [](const char* name, DType dtype, Index size) {
    return PlannedTensor{{name, dtype, {size}}, Origin::kRanks, "layer"};
  };
  const ShardGroup shards =
      plan_shards({{part("a", kF32, 1), part("b", kF32, 4), part("c", kI8, 64)}}, 10).front();
  ASSERT_EQ(shards.size(), 1);
  std::string order;
  for (const PlannedTensor& each : shards.front().tensors) order += each.name;
  EXPECT_EQ(order, "cba");
}

}  // namespace
}  // namespace shardpress
