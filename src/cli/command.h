#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/log.h"
#include "cluster/watchdog.h"
#include "device/backend.h"
#include "runtime/budget.h"
#include "stream/host_context.h"

namespace shardpress {

/// Flags that decide where and how fast a command runs, and not what it computes.
struct Placement {
  std::string device = "auto";
  /// These three are per rank.
  std::optional<int> threads;
  std::optional<Index> device_memory;
  BudgetRequest budget;
  std::optional<int> groups;
  /// In seconds; see `Watchdog`.
  int timeout = kDefaultTimeout;
};

/// Thrown by every rank once a result that is a difference has been printed. The program exits with
/// code 1, and has no more to say.
struct FoundDifference : std::exception {};

/// What every command runs with.
struct Context {
  Worker worker;
  int threads;
  Log& log;
  const Placement& placement;

  [[nodiscard]] HostContext host() const { return {worker.cluster, threads, log}; }
  /// Writes a result to standard output, once and as it is.
  void print(const std::string& text) const;
  /// The same for text that is for people, and may hold a checkpoint's names.
  void show(const std::string& text) const;
};

/// Runs a command on this rank, prints its error once for all ranks, and returns the exit code.
/// An error that the other ranks do not know of ends them all.
[[nodiscard]] int run_command(const Cluster& cluster, const Placement& placement,
                              const std::function<void(const Context&)>& command);

}  // namespace shardpress
