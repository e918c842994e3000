#include "models/tensor_parallel.h"

#include <gtest/gtest.h>

namespace shardpress {
namespace {

using Degrees = std::vector<Index>;

TEST(ParallelDegrees, SplitOrCopyWholeKeyValueHeads) {
  EXPECT_EQ(ParallelDegrees(32, 8).all(), (Degrees{1, 2, 4, 8, 16, 32}));
  EXPECT_EQ(ParallelDegrees(12, 4).all(), (Degrees{1, 2, 4, 12}));
}

TEST(ParallelDegrees, CutNoGroupOrBlock) {
  ParallelDegrees degrees(32, 8);
  degrees.split(14336, 128);  // 112 groups.
  EXPECT_EQ(degrees.all(), (Degrees{1, 2, 4, 8, 16}));
  degrees.split_keys(512, 128);
  EXPECT_EQ(degrees.all(), (Degrees{1, 2, 4}));
  degrees.split(100, 128);
  EXPECT_EQ(degrees.all(), Degrees{1});
}

}  // namespace
}  // namespace shardpress
