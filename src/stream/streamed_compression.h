#pragma once

// Compression that needs no data. Each rank makes whole files, a few rows at a time.

#include <functional>

#include "checkpoint/shard_writer.h"
#include "methods/data_free.h"
#include "methods/outcome.h"
#include "runtime/budget.h"
#include "stream/work.h"

namespace shardpress {

struct StreamedJob {
  const StoredModel& model;
  const Method& method;
  const std::vector<ShardGroup>& shards;
  /// How a module is stored; as a plain weight if absent.
  std::function<std::optional<QuantizedLayout>(const std::string&)> layout_of;
};

/// What compressing each module counted, by module.
using Tallies = std::map<std::string, Tally>;

/// What ties a pass to a record of its progress.
struct StreamHooks {
  /// Whether an earlier run has made the shard.
  std::function<bool(const PlannedShard&)> is_done;
  /// Collective. Called if weights were read ahead of the writing, for scales that span files.
  std::function<void()> measured;
  /// Called by the thread that has committed a shard.
  std::function<void(const PlannedShard&, const FileRecord&, const Tallies&)> committed;
};

struct StreamedResult {
  /// The files that this rank committed.
  FileRecords files;
  /// The outcomes of all layers, without the tallies of shards that an earlier run made.
  std::vector<LayerOutcome> outcomes;
};

/// The memory that a rank needs to stream the job on this many threads, besides `resting_bytes`.
[[nodiscard]] MemoryEstimate streaming_memory(const StreamedJob& job, const Processor& processor,
                                              int threads);

/// Collective. No rank is still writing when it throws an `AgreedError`.
[[nodiscard]] StreamedResult stream_shards(const HostContext& context, Backend& device,
                                           const StreamedJob& job, const Path& folder,
                                           const StreamHooks& hooks);

}  // namespace shardpress
