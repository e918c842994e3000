#pragma once

#include <functional>
#include "calibrate/block_kinds.h"
#include "runtime/budget.h"

namespace shardpress {

/// A walk through a model's blocks, as far as memory and time depend on it.
struct WalkShape {
  const Architecture& model;
  const Method& method;
  /// Of all groups; empty without samples.
  const CalibrationBatches& batches;
  /// The size of a layer in the output, if the method changes it.
  std::function<Index(const LinearSpec&)> stored_bytes;
  BlockKinds kinds{model, method};
};

/// An upper bound on what a rank needs for it, besides `resting_bytes`.
[[nodiscard]] MemoryEstimate calibration_memory(const WalkShape& walk, const RankPosition& position,
                                                WaveShape wave);

}  // namespace shardpress
