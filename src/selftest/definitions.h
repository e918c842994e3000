#pragma once

// Plain functions that the references of several files share.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/range.h"

namespace shardpress::selftest {

[[nodiscard]] inline double plain_sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

[[nodiscard]] inline double plain_softplus(double x) {
  return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
}

/// The indices of the `count` largest values, with ties going to the lower index.
[[nodiscard]] inline std::vector<Index> top_k_of(const std::vector<double>& values, Index count) {
  std::vector<Index> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](Index i) { return values[i]; });
  order.resize(std::min(count, std::ssize(values)));
  return order;
}

/// The columns of samples of these lengths, side by side.
[[nodiscard]] inline std::vector<Range> samples_of(const std::vector<Index>& lengths) {
  std::vector<Range> samples;
  samples.reserve(lengths.size());
  for (const Index length : lengths)
    samples.push_back(Range{0, length}.shifted(samples.empty() ? 0 : samples.back().end));
  return samples;
}

/// More short samples than a GPU takes side by side.
[[nodiscard]] inline std::vector<Index> many_lengths() {
  std::vector<Index> lengths(19);
  for (Index i = 0; i < std::ssize(lengths); ++i) lengths[i] = 9 + i * 5 % 11;
  return lengths;
}

}  // namespace shardpress::selftest
