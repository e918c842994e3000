#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/log.h"
#include "cluster/watchdog.h"
#include "device/backend.h"
#include "runtime/budget.h"
#include "stream/work.h"

namespace shardpress {

/// Flags that decide where and how fast a command runs, and not what it computes.
struct Placement {
  std::string device = "auto";
  /// `threads`, `device_memory` and `budget` are per rank.
  std::optional<int> threads;
  std::optional<Index> device_memory;
  BudgetRequest budget;
  std::optional<int> groups;
  /// The `Watchdog`'s time limit, in seconds.
  int timeout = kDefaultTimeout;
};

/// Thrown by every rank after `verify`, `diff` or `eval` has printed a difference. The program
/// exits with code 1, and prints no error.
struct FoundDifference : std::exception {};

/// What every command runs with.
struct Context {
  Worker worker;
  int threads;
  Log& log;
  const Placement& placement;

  [[nodiscard]] HostContext host() const { return {worker.cluster, threads, log}; }
  /// Collective. Rank 0 writes `text` to standard output, unchanged.
  void print(const std::string& text) const;
  /// Collective. Prints text that may quote a checkpoint's names, with control characters replaced.
  void show(const std::string& text) const;
};

/// Runs a command on this rank, prints its error once for all ranks, and returns the exit code.
/// An error that the other ranks do not know of ends them all.
[[nodiscard]] int run_command(const Cluster& cluster, const Placement& placement,
                              const std::function<void(const Context&)>& command);

}  // namespace shardpress
