#pragma once

#include <memory>

#include "base/log.h"
#include "cluster/cluster.h"

namespace shardpress {

constexpr int kDefaultTimeout = 300;

/// Ends the job, naming the rank, if one is dead, stopped or stuck for `seconds`.
///
/// On each rank a thread sends heartbeats to the next, however busy the rank is, so a slow one is
/// left alone. The same thread watches its own process, which is stuck if it neither computes, nor
/// reads or writes, nor polls for other ranks.
class Watchdog {
 public:
  /// Collective, like the destructor. It does nothing for a single rank, or for 0 seconds.
  Watchdog(const Cluster& cluster, int seconds, Log& log);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

 private:
  class Watch;
  std::unique_ptr<Watch> watch_;
};

}  // namespace shardpress
