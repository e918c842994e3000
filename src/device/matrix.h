#pragma once

#include <span>

#include "base/float_bits.h"
#include "base/range.h"

namespace shardpress {

/// A view of row-major float32 values in a back end's memory. Only kernels may look inside.
///
/// Weights are [outputs, inputs]. Activations are [features, tokens], so that a rank's features are
/// contiguous, and so that norms and softmax run down columns with one token to a SIMD lane.
struct Matrix {
  float* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  /// Floats from one row to the next.
  Index stride = 0;

  [[nodiscard]] SHARDPRESS_HOST_DEVICE float* at(Index row, Index column = 0) const {
    return data + row * stride + column;
  }
  [[nodiscard]] Matrix row_range(Range range) const {
    return {at(range.begin), range.size(), columns, stride};
  }
  [[nodiscard]] Matrix column_range(Range range) const {
    return {at(0, range.begin), rows, range.size(), stride};
  }
  /// The bytes of whole rows, padding included. Not for a view that `column_range` has shifted.
  [[nodiscard]] std::span<std::byte> bytes() const {
    return std::as_writable_bytes(std::span(data, rows * stride));
  }
};

/// A row stride of whole cache lines that is no large power of two, which would map a column to
/// just a few cache sets. Long rows start at multiples of 128 bytes, which tensor cores prefer.
constexpr Index padded_stride(Index columns) {
  const Index step = columns < 4096 ? 16 : 64;
  const Index stride = round_up(columns, step);
  return stride % (4 * step) == 0 ? stride + step : stride;
}

}  // namespace shardpress
