#include "io/record_log.h"

#include "support/helpers.h"

namespace shardpress {
namespace {

using Records = std::vector<std::string>;

std::pair<Records, Index> contents(const Path& path) {
  Records records;
  const Index damaged =
      read_records(path, [&](std::string_view each) { records.emplace_back(each); });
  return {records, damaged};
}

TEST(RecordLog, SealsWithThePublishedHash) {
  // XXH3-128 of no bytes, from xxHash's own test vectors.
  EXPECT_EQ(seal_record(""), "99aa06d3014798d86001c324468d497f \n");
}

TEST(RecordLog, ReadsRecordsThatSpanItsPieces) {
  const TemporaryFolder folder;
  const Records records{"first", std::string(3 << 20, 'x'), "last"};
  RecordLog log(folder.path() / "log");
  log.append({records[0], records[1]});
  log.append({records[2]});
  EXPECT_EQ(contents(folder.path() / "log"), std::pair(records, Index{0}));
}

TEST(RecordLog, TakesAnyCutForAKill) {
  const TemporaryFolder folder;
  const std::string second = seal_record("two");
  for (std::size_t kept = 0; kept < second.size(); ++kept) {
    EXPECT_EQ(contents(folder.add("log", seal_record("one") + second.substr(0, kept))),
              std::pair(Records{"one"}, Index{0}));
  }
}

TEST(RecordLog, SkipsAndCountsALineWithAnyByteChanged) {
  const TemporaryFolder folder;
  for (std::size_t at = 0; at + 1 < seal_record("one").size(); ++at) {
    std::string text = seal_record("one") + seal_record("two");
    text[at] ^= 1;
    EXPECT_EQ(contents(folder.add("log", text)), std::pair(Records{"two"}, Index{1})) << at;
  }
}

}  // namespace
}  // namespace shardpress
