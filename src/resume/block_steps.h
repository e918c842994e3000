#pragma once

#include <optional>
#include <vector>

#include "base/range.h"

namespace shardpress {

struct BlockStep {
  Index block;
  /// The block is finished, and the samples only pass through it.
  bool is_replay = false;
  /// The activations first come from the snapshot.
  bool restores = false;

  friend bool operator==(const BlockStep&, const BlockStep&) = default;
};

/// The shortest way to compress the blocks that are not finished. Without samples, nothing need be
/// replayed. `snapshot` is the block that saved activations are about to enter.
[[nodiscard]] std::vector<BlockStep> plan_steps(const std::vector<bool>& is_finished,
                                                bool has_samples, std::optional<Index> snapshot);

}  // namespace shardpress
