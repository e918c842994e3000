#pragma once

#include "models/block_spec.h"
#include "runtime/observers.h"

namespace shardpress {

/// A rank's rows of the keys and values of one token.
[[nodiscard]] Index cached_rows(const AttentionOp& op, int rank, int ranks);

/// Watches what enters the KV cache. Ranks that share a KV head both see it.
struct CacheObserver {
  CacheObserver(Worker worker, const AttentionOp& op);

  FeatureObserver keys;
  FeatureObserver values;
};

}  // namespace shardpress
