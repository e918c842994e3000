#pragma once

#include "checkpoint/shard_writer.h"
#include "stream/work.h"

namespace shardpress {

/// Collective. The ranks take `files` in turn, and `write(file, pace)` gives each one's record.
/// Returns this rank's records.
template <class File, class Write>
[[nodiscard]] FileRecords deal_files(const Crew& crew, const std::vector<const File*>& files,
                                     const Write& write) {
  std::vector<const File*> own;
  Index bytes = 0;
  for (Index i = crew.cluster.rank(); i < std::ssize(files); i += crew.cluster.size()) {
    own.push_back(files[i]);
    bytes += files[i]->tensor_bytes();
  }
  Pace pace(crew.log, "writing", bytes);
  FileRecords records;
  crew.cluster.together([&] {
    for (const File* file : own) records[file->name] = write(*file, pace);
  });
  return records;
}

}  // namespace shardpress
