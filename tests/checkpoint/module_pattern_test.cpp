#include "tensors/module_pattern.h"

#include "support/helpers.h"

namespace shardpress {
namespace {

ModulePattern pattern(const std::string& text) { return {text, "job.json"}; }

TEST(ModulePattern, APlainEntryIsAWholePath) {
  EXPECT_TRUE(pattern("mlp.gate").matches("mlp.gate"));
  EXPECT_FALSE(pattern("mlp.gate").matches("mlp.gate_proj"));
  EXPECT_TRUE(pattern("Linear").matches("mlp.gate_proj"));
}

TEST(ModulePattern, AnExpressionIsAnchoredAtTheStartOnly) {
  EXPECT_TRUE(pattern("re:.*gate").matches("mlp.gate_proj"));
  EXPECT_FALSE(pattern("re:.*gate$").matches("mlp.gate_proj"));
  EXPECT_FALSE(pattern("re:up|gate").matches("mlp.gate_proj"));
}

TEST(ModulePattern, PathsOutrankExpressionsWhichOutrankTheClass) {
  EXPECT_TRUE(pattern("z").outranks(pattern("re:a")));
  EXPECT_TRUE(pattern("re:a").outranks(pattern("re:b")));
  EXPECT_TRUE(pattern("re:b").outranks(pattern("Linear")));
}

TEST(ModulePattern, AMalformedExpressionNamesItsFile) {
  EXPECT_THAT(refusal_of([] { return pattern("re:*proj"); }), testing::StartsWith("job.json"));
}

}  // namespace
}  // namespace shardpress
