#include "tensors/read_ledger.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>

namespace shardpress {
namespace {

const auto kAll = [](const std::string& /*tensor*/) { return true; };

TEST(ReadLedger, KeepsEvenlySpacedReadsAsOneRun) {
  const std::array<std::byte, 8> bytes{};
  ReadLedger ledger;
  for (const Index offset : {204, 304, 4, 104}) ledger.note("a", offset, bytes);
  ledger.note("b", 0, bytes);
  const Reads reads = ledger.take([](const std::string& name) { return name == "a"; });
  ASSERT_EQ(reads.size(), 1U);
  ASSERT_EQ(reads.at("a").size(), 1U);
  const ReadRun run = reads.at("a").front();
  EXPECT_EQ(std::tuple(run.begin, run.bytes, run.step, run.count), std::tuple(4, 8, 100, 4));
  EXPECT_EQ(ledger.take(kAll).begin()->first, "b");
  EXPECT_TRUE(ledger.take(kAll).empty());
}

TEST(ReadLedger, RunsSpellOutExactlyWhatWasReadInAnyOrder) {
  std::vector<std::byte> tensor(100);
  for (std::size_t i = 0; i < tensor.size(); ++i) tensor[i] = static_cast<std::byte>(i);
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    ReadLedger ledger;
    std::set<std::pair<Index, Index>> read;
    for (int i = 0; i < 20; ++i) {
      const auto offset = static_cast<Index>(random() % 10 * 8);
      const auto size = static_cast<Index>(4 + random() % 2 * 4);
      read.emplace(offset, size);
      ledger.note("a", offset, std::span(tensor).subspan(offset, size));
    }
    std::set<std::pair<Index, Index>> spelt;
    const Reads reads = ledger.take(kAll);
    for (const ReadRun& run : reads.at("a")) {
      std::uint64_t hash = 0;
      for (Index i = 0, offset = run.begin; i < run.count; ++i, offset += run.step) {
        spelt.emplace(offset, run.bytes);
        hash += hash_of_read(offset, std::span(tensor).subspan(offset, run.bytes));
      }
      EXPECT_EQ(hash, run.hash) << seed;
    }
    EXPECT_EQ(spelt, read) << seed;
  }
}

}  // namespace
}  // namespace shardpress
