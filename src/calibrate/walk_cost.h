#pragma once

#include <functional>

#include "calibrate/block_kinds.h"
#include "runtime/budget.h"

namespace shardpress {

/// A walk through a model's blocks, as far as memory and time depend on it.
struct WalkShape {
  const StoredModel& model;
  const Method& method;
  /// The samples of all groups; empty if the method needs none.
  const CalibrationBatches& batches;
  /// The size of a layer in the output, if the method changes it.
  std::function<Index(const LinearSpec&)> stored_bytes;
  BlockKinds kinds{model.architecture(), method};
};

/// Beside a GPU, a thread reads each of an expert's layers.
constexpr int kReadersOfExpert = 3;

/// Folds the costs of all sites into what the walk takes of one rank.
[[nodiscard]] PassCost walk_cost(const WalkShape& walk, const RankPosition& position,
                                 WaveShape wave);

}  // namespace shardpress
