#pragma once

#include <limits>
#include <span>

#include "base/range.h"

namespace shardpress {

/// The product of the extents that are not 0, which bounds every stride even of an empty tensor.
/// The largest `Index` if that overflows, or if an extent is negative.
[[nodiscard]] inline Index span_of(std::span<const Index> shape) {
  Index product = 1;
  for (const Index extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(product, std::max<Index>(extent, 1), &product)) {
      return std::numeric_limits<Index>::max();
    }
  }
  return product;
}

}  // namespace shardpress
