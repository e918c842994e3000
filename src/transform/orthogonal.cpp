#include "transform/orthogonal.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/split_mix.h"

namespace shardpress {
namespace {

// Rows are `width` values long, so a butterfly over `half` rows is one over a run of values.
void apply_hadamard(std::span<float> matrix, Index size, Index width) {
  for (Index half = width; half < size * width; half *= 2) {
    for (Index first = 0; first < std::ssize(matrix); first += 2 * half) {
      float* top = &matrix[first];
      float* bottom = top + half;
#pragma omp simd
      for (Index i = 0; i < half; ++i) {
        const float sum = top[i] + bottom[i];
        bottom[i] = top[i] - bottom[i];
        top[i] = sum;
      }
    }
  }
}

void apply_hartley(std::span<float> matrix, const std::vector<float>& wave) {
  const Index size = std::ssize(wave);
  const Index run = std::ssize(matrix) / size;
  const std::vector<float> before(matrix.begin(), matrix.end());
  std::ranges::fill(matrix, 0.0F);
  for (Index row = 0; row < size; ++row) {
    float* output = &matrix[row * run];
    for (Index column = 0; column < size; ++column) {
      const float entry = wave[row * column % size];
      const float* input = &before[column * run];
#pragma omp simd
      for (Index i = 0; i < run; ++i) output[i] += entry * input[i];
    }
  }
}

}  // namespace

Orthogonal::Orthogonal(Index size, std::uint64_t seed) {
  // Blocks of whole groups of weights, and of few Hartley rows.
  constexpr Index kStep = 128;
  for_each_piece({0, size}, round_up(ceil_div(size, ceil_div(size, kLargestBlock)), kStep),
                 [&](Range block) { blocks_.push_back(block); });
  for (Index i = 0; i < size; ++i) signs_.push_back(split_mix(seed, i) >> 63 == 0 ? 1.0F : -1.0F);
  for (const Range block : blocks_) {
    std::vector<float>& wave = waves_.emplace_back(block.size() / (block.size() & -block.size()));
    for (std::size_t i = 0; i < wave.size(); ++i) {
      const double angle =
          2 * std::numbers::pi * static_cast<double>(i) / static_cast<double>(wave.size());
      wave[i] = static_cast<float>((std::cos(angle) + std::sin(angle)) / std::sqrt(block.size()));
    }
  }
}

void Orthogonal::apply(std::size_t block, std::span<float> matrix) const {
  const Range rows = blocks_[block];
  const Index width = std::ssize(matrix) / rows.size();
  for (Index row = 0; row < rows.size(); ++row) {
    const float sign = signs_[rows.begin + row];
    for (float& value : matrix.subspan(row * width, width)) value *= sign;
  }
  apply_hadamard(matrix, rows.size() / std::ssize(waves_[block]), width);
  apply_hartley(matrix, waves_[block]);
}

}  // namespace shardpress
