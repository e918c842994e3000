#pragma once

#include "checkpoint/shard_writer.h"
#include "stream/work.h"
#include "tensors/exported.h"

namespace shardpress {

/// What a rank needs to write such files, beyond `kTransposingBytes`.
[[nodiscard]] Index exporting_bytes(int threads);

/// Streams one file to `path`, and commits it unless `before_commit` throws.
FileRecord write_exported_file(const ExportedFile& file, const Path& path, int threads,
                               PassProgress& progress,
                               const std::function<void()>& before_commit = nullptr);

using FileCommitted = std::function<void(const std::string& name, const FileRecord&)>;

/// Collective. The ranks take the files in turn. Returns this rank's records.
[[nodiscard]] FileRecords write_exported_files(const HostContext& context,
                                               const std::vector<const ExportedFile*>& files,
                                               const Path& folder,
                                               const FileCommitted& committed = nullptr);

/// Those, and which tensors it leaves out.
void log_warnings(const Exported& exported, Log& log);

}  // namespace shardpress
