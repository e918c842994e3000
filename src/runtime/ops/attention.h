#pragma once

#include "models/block_spec.h"
#include "runtime/observers.h"

namespace shardpress {

/// Watches what enters the KV cache. Ranks that share a KV head both see it.
struct CacheObserver {
  CacheObserver(Worker worker, const AttentionOp& op);

  FeatureObserver keys;
  FeatureObserver values;
};

}  // namespace shardpress
