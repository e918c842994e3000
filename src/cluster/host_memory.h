#pragma once

#include <optional>
#include <string>
#include "base/file.h"
#include "cluster/cluster.h"

namespace shardpress {

/// A limit on the memory of some processes together.
struct MemoryLimit {
  Index bytes;
  /// For messages: "the cgroup's limit".
  std::string source;
  /// The same text for all the processes of a node that share it.
  std::string scope;
};

/// The limits on this process: its cgroups', Slurm's, and what the node has available.
/// `root` is where /proc and /sys are found.
[[nodiscard]] std::vector<MemoryLimit> find_memory_limits(const Path& root);

struct MemoryShare {
  Index bytes;
  /// "nine tenths of the cgroup's limit of 4.0 GB, shared by 2 ranks".
  std::string reason;
};

/// What a rank may plan to use, if `sharers(limit)` ranks fall under each limit.
[[nodiscard]] MemoryShare share_of_memory(const std::vector<MemoryLimit>& limits,
                                          const std::function<Index(const MemoryLimit&)>& sharers);
/// Collective. The same for the ranks of a job.
[[nodiscard]] MemoryShare share_of_memory(const Cluster& cluster);

/// The most that this process has had resident.
[[nodiscard]] std::optional<Index> peak_memory();

}  // namespace shardpress
