#include "runtime/packing.h"

#include <algorithm>
#include <iterator>

namespace shardpress {
namespace {

// Leaves out samples of no length. The parts have about equally many tokens: a sample goes where
// its middle lies.
std::vector<Batch> pack_in_parts(Index samples, const std::function<Index(Index)>& length_of,
                                 Index batch_tokens) {
  Index total = 0;
  for (Index i = 0; i < samples; ++i) total += length_of(i);
  std::vector<Batch> batches;
  for (Index i = 0, before = 0; before < total; ++i) {
    const Index length = length_of(i);
    if (length == 0) continue;
    const auto part = static_cast<int>((before + length / 2) * kParts / total);
    place_sample(length, part, batch_tokens, batches);
    before += length;
  }
  return batches;
}

}  // namespace

std::vector<Index> lengths_of(std::span<const Sample> samples) {
  std::vector<Index> lengths;
  lengths.reserve(samples.size());
  for (const Sample& sample : samples) lengths.push_back(std::ssize(sample));
  return lengths;
}

void place_sample(Index length, int part, Index batch_tokens, std::vector<Batch>& batches) {
  if (batches.empty() || batches.back().part != part ||
      batches.back().size() + length > batch_tokens) {
    batches.push_back({.part = part});
  }
  Batch& batch = batches.back();
  batch.samples.push_back({batch.size(), batch.size() + length});
}

CalibrationBatches lay_out_samples(Index samples, const std::function<Index(Index)>& length_of,
                                   Index held_out, Index batch_tokens) {
  const auto pack = [&](bool held) {
    return pack_in_parts(
        samples,
        [&](Index i) { return is_among_spread(i, samples, held_out) == held ? length_of(i) : 0; },
        batch_tokens);
  };
  CalibrationBatches batches{pack(false)};
  batches.fitted_count = std::ssize(batches.all);
  batches.any_held_out = held_out > 0;
  std::ranges::move(pack(true), std::back_inserter(batches.all));
  Index before = 0;
  for (Batch& batch : batches.all) {
    batch.first_sample = before;
    before += std::ssize(batch.samples);
  }
  return batches;
}

}  // namespace shardpress
