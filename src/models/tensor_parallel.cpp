#include "models/tensor_parallel.h"

#include <algorithm>
#include <numeric>

namespace shardpress {
namespace {

constexpr Index kLargestDegree = 1024;

Index units_in(Index extent, Index unit) { return extent % unit == 0 ? extent / unit : 1; }

}  // namespace

void ParallelDegrees::split(Index extent, Index unit) {
  most_parts_ = std::gcd(most_parts_, units_in(extent, unit));
}

void ParallelDegrees::split_keys(Index extent, Index unit) {
  most_key_parts_ = std::gcd(most_key_parts_, units_in(extent, unit));
}

bool ParallelDegrees::allow(Index degree) const {
  const Index key_parts = degree % kv_heads_ == 0 ? kv_heads_ : degree;
  return most_parts_ % degree == 0 && most_key_parts_ % key_parts == 0;
}

std::vector<Index> ParallelDegrees::all() const {
  std::vector<Index> degrees;
  for (Index degree = 1; degree <= std::min(most_parts_, kLargestDegree); ++degree) {
    if (allow(degree)) degrees.push_back(degree);
  }
  return degrees;
}

}  // namespace shardpress
