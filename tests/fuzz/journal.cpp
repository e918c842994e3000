// A journal. Sections: records, which are given their checksums, and then the rest of the file.

#include "fuzz/fuzz.h"
#include "io/record_log.h"
#include "resume/history.h"

namespace shardpress {
namespace {

std::vector<std::string> records_of(const History& history) {
  std::vector<std::string> records = encode(history.reads);
  if (history.start && !history.is_of_later_release()) records.push_back(encode(*history.start));
  if (history.allocation) records.push_back(encode(*history.allocation));
  if (history.snapshot) records.push_back(encode(*history.snapshot));
  for (const auto& [name, shard] : history.shards) records.push_back(encode(shard));
  for (const auto& [number, block] : history.blocks) records.push_back(encode(block));
  return records;
}

}  // namespace

void fuzz(std::string_view input) {
  const std::vector<std::string> sections = sections_of(input, 2);
  const std::vector<std::string> written = lines_of(sections[0]);
  std::string content;
  for (const std::string& record : written) content += seal_record(record);

  History history;
  std::size_t read = 0;
  read_records(put_file("journal.log", content + sections[1]), [&](std::string_view record) {
    require(read >= written.size() || record == written[read], "records come as they were written");
    ++read;
    history.add(record);
  });
  require(read >= written.size(), "what follows the records hides none of them");
  for (const auto& [name, shard] : history.shards) {
    require(name.find('/') == std::string::npos, "a shard is in the output's folder");
  }

  History again;
  const std::vector<std::string> records = records_of(history);
  for (const std::string& record : records) again.add(record);
  require(!again.has_gaps && records_of(again) == records, "what was read can be written again");
}

}  // namespace shardpress
