#pragma once

#include "checkpoint/shard_writer.h"
#include "stream/work.h"

namespace shardpress {

/// Collective. The ranks take `files` in turn, and `write(file, progress)` gives each one's record.
/// Returns this rank's records.
template <class File, class Write>
[[nodiscard]] FileRecords deal_files(const HostContext& context,
                                     const std::vector<const File*>& files, const Write& write) {
  std::vector<const File*> own;
  Index bytes = 0;
  for (Index i = context.cluster.rank(); i < std::ssize(files); i += context.cluster.size()) {
    own.push_back(files[i]);
    bytes += files[i]->tensor_bytes();
  }
  PassProgress progress(context.log, "writing", bytes);
  FileRecords records;
  context.cluster.together([&] {
    for (const File* file : own) records[file->name] = write(*file, progress);
  });
  return records;
}

}  // namespace shardpress
