#pragma once

#include <optional>
#include <string>

#include "device/backend.h"
#include "device/cuda/gpu.h"

namespace shardpress::cuda {

/// How this rank's GPU is shared with, and reachable from, the other ranks.
struct Neighbours {
  /// The number of ranks that use this GPU's memory, this rank included.
  Index sharers;
  /// Why NCCL cannot link the ranks, if it cannot: a warning that is the same on every rank.
  std::optional<std::string> against_nccl;
};

/// Collective. Compares the ranks' GPUs.
[[nodiscard]] Neighbours meet_neighbours(const Cluster& cluster, const Gpu& gpu);

/// Collective. NCCL opens a link when it is first used. This uses them all, so that a bad one shows
/// before the job starts, and so that their buffers are not counted as free memory.
void try_links(Worker worker);

}  // namespace shardpress::cuda
