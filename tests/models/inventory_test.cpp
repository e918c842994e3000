#include "models/inventory.h"

#include <gtest/gtest.h>

#include <array>
#include <nlohmann/json.hpp>

namespace shardpress {
namespace {

TEST(Inventory, KeepsDenseTheLayersThatAFamilyNames) {
  const Json config{{"model_type", "house"}};
  const std::vector<TensorShape> matrices{{"model.layers.0.mlp.down_proj.weight", {64, 64}},
                                          {"model.layers.0.self_attn.o_proj.weight", {64, 64}}};
  // Only whole parts of a name count.
  constexpr std::array<std::string_view, 2> kDense{"self_attn.o_proj", "proj"};
  const Inventory found = take_inventory({config, "config.json"}, nullptr, matrices, kDense);
  ASSERT_EQ(found.sets.size(), 2);
  for (const FusedSet& set : found.sets)
    EXPECT_EQ(set.on_request, set.layers.front().module.ends_with("o_proj"));
}

}  // namespace
}  // namespace shardpress
