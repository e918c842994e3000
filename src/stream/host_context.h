#pragma once

#include "base/log.h"
#include "cluster/cluster.h"

namespace shardpress {

/// The ranks, threads and log of a pass that needs no back end.
struct HostContext {
  const Cluster& cluster;
  int threads;
  Log& log;
};

}  // namespace shardpress
