#pragma once

#include <vector>

#include "base/range.h"

namespace shardpress {

/// The tensor-parallel degrees that a model allows. Engines split attention by head, and with
/// more devices than key-value heads copy each of those to several.
class ParallelDegrees {
 public:
  ParallelDegrees(Index heads, Index kv_heads)
      : most_parts_(heads), kv_heads_(kv_heads), most_key_parts_(kv_heads) {}

  /// Every device takes an equal share of `extent`, in whole units.
  void split(Index extent, Index unit = 1);
  /// `split` for the rows of keys or values, which devices may also replicate.
  void split_keys(Index extent, Index unit);

  [[nodiscard]] bool allow(Index degree) const;
  /// The allowed degrees up to 1024, in rising order. `allow` has no such limit.
  [[nodiscard]] std::vector<Index> all() const;

 private:
  Index most_parts_;
  Index kv_heads_;
  Index most_key_parts_;
};

}  // namespace shardpress
