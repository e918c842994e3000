#include "forward/batch.h"

namespace shardpress {
namespace {

void pack(const Sample& sample, int part, Index batch_tokens, std::vector<Batch>& batches) {
  if (batches.empty() || batches.back().part != part ||
      batches.back().size() + std::ssize(sample) > batch_tokens) {
    batches.push_back({.part = part});
  }
  Batch& batch = batches.back();
  batch.samples.push_back({batch.size(), batch.size() + std::ssize(sample)});
  batch.tokens.insert(batch.tokens.end(), sample.begin(), sample.end());
}

// The parts have about equally many tokens: a sample goes where its middle lies.
std::vector<Batch> pack_in_parts(const std::vector<const Sample*>& samples, Index batch_tokens) {
  Index total = 0;
  for (const Sample* sample : samples) total += std::ssize(*sample);
  std::vector<Batch> batches;
  Index before = 0;
  for (const Sample* sample : samples) {
    const auto part = static_cast<int>((before + std::ssize(*sample) / 2) * kParts / total);
    pack(*sample, part, batch_tokens, batches);
    before += std::ssize(*sample);
  }
  return batches;
}

}  // namespace

std::vector<Batch> make_batches(std::span<const Sample> samples, Index batch_tokens) {
  std::vector<Batch> batches;
  for (const Sample& sample : samples) pack(sample, 0, batch_tokens, batches);
  return batches;
}

bool is_among_spread(Index index, Index size, Index count) {
  return (index + 1) * count / size > index * count / size;
}

CalibrationBatches hold_out(std::span<const Sample> samples, Index count, Index batch_tokens) {
  std::vector<const Sample*> fitted;
  std::vector<const Sample*> held;
  for (Index i = 0; i < std::ssize(samples); ++i) {
    (is_among_spread(i, std::ssize(samples), count) ? held : fitted).push_back(&samples[i]);
  }
  CalibrationBatches batches{pack_in_parts(fitted, batch_tokens)};
  batches.fitted_count = std::ssize(batches.all);
  batches.any_held_out = count > 0;
  for (Batch& batch : pack_in_parts(held, batch_tokens)) batches.all.push_back(std::move(batch));
  Index before = 0;
  for (Batch& batch : batches.all) {
    batch.first_sample = before;
    before += std::ssize(batch.samples);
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

Index count_tokens(Batches batches) {
  Index tokens = 0;
  for (const Batch& batch : batches) tokens += batch.size();
  return tokens;
}

}  // namespace shardpress
