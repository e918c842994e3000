#pragma once

#include <vector>

#include "checkpoint/logical_checkpoint.h"
#include "stream/work.h"

namespace shardpress {

/// What a pass over the dequantized values of some float tensors found.
struct Census {
  Index values = 0;
  Index zeros = 0;
  Index non_finite = 0;
  /// Runs of four columns with more than two values other than zero. Whatever is not a matrix of
  /// whole runs counts as having one.
  Index crowded = 0;

  void add(const Census& other);
  [[nodiscard]] bool is_two_of_four() const { return values > 0 && crowded == 0; }
};

/// Collective. A census for each of the checkpoint's tensors, in their order; empty for other types
/// than floats.
[[nodiscard]] std::vector<Census> take_census(const HostContext& context,
                                              const LogicalCheckpoint& source);

}  // namespace shardpress
