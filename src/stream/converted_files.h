#pragma once

#include "checkpoint/shard_writer.h"
#include "stream/conversion.h"
#include "stream/work.h"

namespace shardpress {

/// Shards of at most `max_bytes`. If there is just one, it is model.safetensors.
[[nodiscard]] ShardGroup plan_files(const Conversion& conversion, Index max_bytes);

/// Streams one shard into the folder, and commits it.
FileRecord write_shard(const LogicalCheckpoint& source, const Conversion& conversion,
                       const PlannedShard& shard, const Path& folder, int threads,
                       PassProgress& progress);

/// Collective. The ranks take the shards in turn, and all get the records of all.
[[nodiscard]] FileRecords write_shards(const HostContext& context, const LogicalCheckpoint& source,
                                       const Conversion& conversion, const ShardGroup& shards,
                                       const Path& folder);

}  // namespace shardpress
