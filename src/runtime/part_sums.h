#pragma once

// Sums over the samples that have the same bits however the parts are shared among groups: each
// part is summed from zero, and the parts are added in order.

#include <map>
#include "device/buffer.h"
#include "runtime/cost.h"

namespace shardpress {

/// A sum of arrays of floats, in the back end's memory.
class PartSum {
 public:
  /// `batches` are all those that may be added.
  PartSum(Worker worker, Index size, Batches batches);

  /// Where to add a batch of this part. The parts must come in order.
  [[nodiscard]] const Buffer<float>& of(int part);
  /// Collective.
  [[nodiscard]] Buffer<float> finish() &&;

  /// The cost of one while `filling` goes on, and of `finish`, which holds the total. An expert's
  /// tokens are all in one part.
  [[nodiscard]] static Cost cost(const Load& load, Index size, bool one_part,
                                 const Cost& filling = {});

 private:
  void fold(const Buffer<float>& addend);
  void add_other_groups();

  Worker worker_;
  Index size_;
  /// The first group adds each part to the first as soon as it ends. The others must keep theirs
  /// apart.
  std::vector<Buffer<float>> sums_;
  int part_ = -1;
  std::size_t current_ = 0;
};

/// Collective. Merges `kParts` equal runs of values with `add(total, value)`. Those of other
/// groups' parts are not read.
template <class T, class Add>
[[nodiscard]] std::vector<T> add_parts(Worker worker, std::vector<T> parts, const Add& add) {
  const Index size = std::ssize(parts) / kParts;
  if (worker.groups() > 1) {
    const Index own = kParts / worker.groups() * size;
    const auto first = parts.begin() + worker.group() * own;
    parts = worker.data_parallel->concatenate(std::vector(first, first + own));
  }
  std::vector<T> totals(size);
  for (Index i = 0; i < std::ssize(parts); ++i) add(totals[i % size], parts[i]);
  return totals;
}

}  // namespace shardpress
