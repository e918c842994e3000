#include "base/strings.h"

#include <gtest/gtest.h>

namespace shardpress {
namespace {

TEST(Strings, SizesComeInDecimalAndBinaryUnits) {
  EXPECT_EQ(parse_size("5GB"), 5'000'000'000);
  EXPECT_EQ(parse_size("1.5 gib"), 1'610'612'736);
  EXPECT_EQ(parse_size("16G"), 17'179'869'184);
  EXPECT_EQ(parse_size("1000"), 1000);
  for (const char* bad : {"", "GB", "-1MB", "0", "5 parsecs", "nan", "1e30"}) {
    EXPECT_EQ(parse_size(bad), std::nullopt) << bad;
  }
}

TEST(Strings, QuantitiesReadNaturally) {
  EXPECT_EQ(format_bytes(269'060'552), "269.1 MB");
  EXPECT_EQ(format_duration(59.6), "1 min 00 s");
  EXPECT_EQ(format_duration(7620), "2 h 07 min");
  EXPECT_EQ(counted(1, "rank"), "1 rank");
}

TEST(Strings, NearestCountsEdits) {
  EXPECT_EQ(nearest("Sparsty", {"scope", "sparsity", "score"}), "sparsity");
  EXPECT_EQ(nearest("calib", {"help", "calibration"}), "calibration");
  EXPECT_EQ(nearest("architectures", {"correct", "prune"}), "");
}

}  // namespace
}  // namespace shardpress
