#include "resume/history.h"

#include <gtest/gtest.h>

#include <string>

namespace shardpress {
namespace {

// Takes "x" for a finished block. Gives "3" to compress, "(3)" to replay, and "^" to restore.
std::string steps_for(const std::string& blocks, std::optional<Index> snapshot,
                      bool has_samples = true) {
  std::vector<bool> is_finished;
  for (const char each : blocks) is_finished.push_back(each == 'x');
  std::string text;
  for (const BlockStep& step : plan_steps(is_finished, has_samples, snapshot)) {
    const std::string number = std::to_string(step.block);
    text += (step.restores ? "^" : "") + (step.is_replay ? "(" + number + ")" : number);
  }
  return text;
}

TEST(BlockSteps, ReplayOnlyFromTheSnapshotOn) {
  EXPECT_EQ(steps_for("xxx..", std::nullopt), "(0)(1)(2)34");
  EXPECT_EQ(steps_for("xxx..", 2), "^(2)34");
  EXPECT_EQ(steps_for("xxx..", 3), "^34");
}

TEST(BlockSteps, JumpToTheSnapshotAfterAnEarlierBlockIsRedone) {
  EXPECT_EQ(steps_for("x.xxx.", 4), "(0)1^(4)5");
  EXPECT_EQ(steps_for("xx...", 3), "(0)(1)234");
}

TEST(BlockSteps, EndWithTheLastUnfinishedBlock) {
  EXPECT_EQ(steps_for(".xxx", 3), "0");
  EXPECT_EQ(steps_for("xxx", 2), "");
}

TEST(BlockSteps, ReplayNothingWithoutSamples) { EXPECT_EQ(steps_for("x.x.", 3, false), "13"); }

}  // namespace
}  // namespace shardpress
