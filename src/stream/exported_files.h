#pragma once

// The local writer: one rank streams each file of `LazyTensor`s from start to end.

#include <set>

#include "checkpoint/shard_writer.h"
#include "stream/work.h"
#include "tensors/exported.h"

namespace shardpress {

/// The bytes of memory that a rank needs to write exported files, beyond `kTransposingBytes`.
[[nodiscard]] Index exporting_bytes(int threads);

/// Streams one file to `path`, and commits it unless `before_commit` throws.
FileRecord write_exported_file(const ExportedFile& file, const Path& path, int threads,
                               PassProgress& progress,
                               const std::function<void()>& before_commit = nullptr);

using FileCommitted = std::function<void(const std::string& name, const FileRecord&)>;

/// Collective. The ranks take the files that are not `skipped` in turn. Returns this rank's
/// records.
[[nodiscard]] FileRecords write_exported_files(const HostContext& context,
                                               const std::vector<ExportedFile>& files,
                                               const Path& folder,
                                               const FileCommitted& committed = nullptr,
                                               const std::set<std::string>& skipped = {});

/// Logs the export's warnings, and which tensors it leaves out.
void log_warnings(const Exported& exported, Log& log);

}  // namespace shardpress
