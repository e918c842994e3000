#pragma once

#include <optional>
#include <string>
#include "base/file.h"
#include "cluster/cluster.h"

namespace shardpress {

/// A limit on the total host memory of a set of processes.
struct MemoryLimit {
  Index bytes;
  /// The limit's name in messages, such as "the cgroup's limit".
  std::string source;
  /// Identifies the limit: equal for all the processes of a node that fall under it.
  std::string scope;
};

/// The limits on this process: its cgroups', Slurm's, and what the node has available.
/// `root` is where /proc and /sys are found.
[[nodiscard]] std::vector<MemoryLimit> find_memory_limits(const Path& root);

struct MemoryShare {
  Index bytes;
  /// For messages, such as "nine tenths of the cgroup's limit of 4.0 GB, shared by 2 ranks".
  std::string reason;
};

/// The host memory that a rank may plan to use, if `sharers(limit)` ranks share each limit.
[[nodiscard]] MemoryShare share_of_memory(const std::vector<MemoryLimit>& limits,
                                          const std::function<Index(const MemoryLimit&)>& sharers);
/// Collective. This rank's share of host memory, given where the job's other ranks run.
[[nodiscard]] MemoryShare share_of_memory(const Cluster& cluster);

/// The peak resident size of this process, in bytes.
[[nodiscard]] std::optional<Index> peak_memory();

}  // namespace shardpress
