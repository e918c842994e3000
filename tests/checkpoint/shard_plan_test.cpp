#include "tensors/shard_plan.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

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

TEST(ShardPlan, TheIndexIsWhatTheJsonLibraryWrites) {
  const std::vector<std::vector<std::string>> sets{{"b.10", "\u00e9", "a\"{\\\n"}, {"b.2", "B"}};
  std::vector<ShardGroup> groups;
  nlohmann::json index{{"metadata", {{"total_size", 0}}}, {"weight_map", nlohmann::json::object()}};
  EXPECT_EQ(make_index(groups), index.dump(2) + "\n");

  for (const std::vector<std::string>& names : sets) {
    PlannedShard shard{.name = "file " + std::to_string(groups.size())};
    for (const std::string& name : names) {
      shard.tensors.push_back(tensor(name, kF32, 3));
      index["weight_map"][name] = shard.name;
    }
    groups.push_back({shard});
  }
  index["metadata"]["total_size"] = 5 * 3 * 4;
  EXPECT_EQ(make_index(groups), index.dump(2) + "\n");
}

}  // namespace
}  // namespace shardpress
