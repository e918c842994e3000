#pragma once

#include <limits>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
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

[[nodiscard]] inline Index elements_of(std::span<const Index> shape) {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies());
}

/// The shape without its sides of 1.
[[nodiscard]] inline std::vector<Index> squeezed(std::vector<Index> shape) {
  std::erase(shape, 1);
  return shape;
}

/// The strides of a row-major tensor, as PyTorch gives them.
[[nodiscard]] inline std::vector<Index> row_major_strides(const std::vector<Index>& shape) {
  std::vector<Index> strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i)
    strides[i - 2] = strides[i - 1] * std::max<Index>(shape[i - 1], 1);
  return strides;
}

/// A shape for messages, such as "[576, 1536]".
[[nodiscard]] std::string format_shape(const std::vector<Index>& shape);

struct TensorSpec {
  std::string name;
  DType dtype;
  std::vector<Index> shape;

  [[nodiscard]] Index bytes() const { return dtype.bits * elements_of(shape) / 8; }
};

}  // namespace shardpress
