#pragma once

#include <cstddef>

#include "base/range.h"

namespace shardpress {

/// Matrices are quickest whose sides are multiples of this.
constexpr Index kTransposedTile = 32;

/// Elements have `width` bytes: 1, 2, 4 or 8. Steps are the bytes from one row to the next.
void transpose_bytes(const std::byte* from, Index from_step, std::byte* to, Index to_step,
                     Index rows, Index columns, Index width);

}  // namespace shardpress
