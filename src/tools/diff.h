#pragma once

#include <string>
#include <vector>

#include "checkpoint/logical_checkpoint.h"
#include "stream/work.h"

namespace shardpress {

struct Difference {
  std::string tensor;
  /// "only in A", "12 of 4096 values differ; ...".
  std::string how;
};

struct Comparison {
  /// The names that either checkpoint has, less the unmatched scales.
  Index tensors = 0;
  /// The tensors that differ, sorted by name.
  std::vector<Difference> differences;
  /// Tensors with equal values that are stored in different ways.
  Index stored_differently = 0;
  /// Scales of activations that only one side has. They belong to its format, not to the weights.
  Index unmatched_scales = 0;
};

/// Collective. Compares dequantized values. Zeros of either sign are equal, and so are NaNs.
[[nodiscard]] Comparison compare(const HostContext& context, const LogicalCheckpoint& a,
                                 const LogicalCheckpoint& b);

}  // namespace shardpress
