#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/range.h"

namespace shardpress {

/// A random orthogonal matrix Q of any size, with entries of about one magnitude, that is applied
/// without being formed.
///
/// It is block-diagonal, so that a few rows of QW need only one block's rows of W. A block of
/// m * 2^k features flips random signs, and then takes the Kronecker product of a Hartley matrix of
/// size m and a Hadamard matrix.
class Orthogonal {
 public:
  static constexpr Index kLargestBlock = 1024;

  Orthogonal(Index size, std::uint64_t seed);

  [[nodiscard]] Index size() const { return std::ssize(signs_); }
  [[nodiscard]] const std::vector<Range>& blocks() const { return blocks_; }

  /// Multiplies a row-major matrix, which has the rows of one block, by that block. No column's
  /// bits depend on the others.
  void apply(std::size_t block, std::span<float> matrix) const;

 private:
  std::vector<Range> blocks_;
  std::vector<float> signs_;
  /// For each block, the m values that its Hartley matrix is made of, with the normalization.
  std::vector<std::vector<float>> waves_;
};

}  // namespace shardpress
