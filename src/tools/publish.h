#pragma once

// The outputs of `convert` and `strip`, which are whole or absent, and do not resume.

#include "output/publisher.h"

namespace shardpress {

/// Collective. `report` has what is particular to the command.
void publish_folder(const HostContext& context, const Publication& publication,
                    const Exported& exported, Json report);

/// Throws `InputError` unless the file is ours to write. Changes nothing.
void check_single_output(const Path& file, const Checkpoint& source, bool overwrite);
/// Not collective. Writes the one file of `exported` to the publication's output, with its texts
/// beside it.
void publish_file(const Exported& exported, const Publication& publication, int threads, Log& log);

}  // namespace shardpress
