#include "models/tensor_names.h"

#include <gtest/gtest.h>

namespace shardpress {
namespace {

TEST(TensorNames, AreOrderedPartByPartWithNumbersFirstAndByValue) {
  const std::vector<std::string_view> names{"9",    "",       "a",     "a.2",   "a.2.b", "a.9.z",
                                            "a.10", "a.10.b", "a.19",  "a.100", "a.",    "a.1x",
                                            "a.b",  "a.b.c",  "a.b-c", "a.bc",  "a-b",   "ab"};
  for (std::size_t i = 0; i < names.size(); ++i) {
    for (std::size_t j = 0; j < names.size(); ++j)
      EXPECT_EQ(comes_before(names[i], names[j]), i < j) << names[i] << " and " << names[j];
  }
}

}  // namespace
}  // namespace shardpress
