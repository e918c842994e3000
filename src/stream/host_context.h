#pragma once

#include "base/log.h"
#include "cluster/cluster.h"

namespace shardpress {

/// Who runs a tool.
struct HostContext {
  const Cluster& cluster;
  int threads;
  Log& log;
};

}  // namespace shardpress
