#include "runtime/batch.h"

#include "runtime/packing.h"

namespace shardpress {

std::vector<Batch> make_batches(std::span<const Sample> samples, Index batch_tokens) {
  std::vector<Batch> batches;
  for (const Sample& sample : samples) {
    place_sample(std::ssize(sample), 0, batch_tokens, batches);
    batches.back().tokens.insert(batches.back().tokens.end(), sample.begin(), sample.end());
  }
  return batches;
}

bool is_among_spread(Index index, Index size, Index count) {
  return (index + 1) * count / size > index * count / size;
}

CalibrationBatches hold_out(std::span<const Sample> samples, Index count, Index batch_tokens) {
  const Index size = std::ssize(samples);
  CalibrationBatches batches =
      lay_out_samples(size, [&](Index i) { return std::ssize(samples[i]); }, count, batch_tokens);
  auto batch = batches.all.begin();
  for (const bool held : {false, true}) {
    for (Index i = 0; i < size; ++i) {
      if (is_among_spread(i, size, count) != held) continue;
      batch->tokens.insert(batch->tokens.end(), samples[i].begin(), samples[i].end());
      if (std::ssize(batch->tokens) == batch->size()) ++batch;
    }
  }
  return batches;
}

CalibrationBatches CalibrationBatches::share(int group, int groups) const {
  CalibrationBatches own{.any_held_out = any_held_out};
  for (Index i = 0; i < std::ssize(all); ++i) {
    if (all[i].part * groups / kParts != group) continue;
    own.all.push_back(all[i]);
    if (i < fitted_count) ++own.fitted_count;
  }
  return own;
}

Index widest(Batches batches) {
  Index tokens = 0;
  for (const Batch& batch : batches) tokens = std::max(tokens, batch.size());
  return tokens;
}

Index longest_sample(Batches batches) {
  Index longest = 0;
  for (const Batch& batch : batches) {
    for (const Range sample : batch.samples) longest = std::max(longest, sample.size());
  }
  return longest;
}

Index count_tokens(Batches batches) {
  Index tokens = 0;
  for (const Batch& batch : batches) tokens += batch.size();
  return tokens;
}

}  // namespace shardpress
