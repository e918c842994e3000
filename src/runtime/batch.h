#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/range.h"
#include "data/samples/samples.h"

namespace shardpress {

/// The samples are always cut into this many parts, whose statistics are added in order. So groups
/// of ranks can each take some, and change no bit.
constexpr int kParts = 8;

/// Whole samples side by side, without padding: the columns of one activation matrix.
struct Batch {
  /// The token ids; empty if the columns are an expert's, or are only planned for.
  std::vector<TokenId> tokens;
  /// The columns of each sample.
  std::vector<Range> samples;
  int part = 0;
  /// For calibration, how many samples the batches before it have, in all groups.
  Index first_sample = 0;
  /// Set while the model writes samples, to the position of the one token that each has here.
  std::optional<Index> position;

  [[nodiscard]] Index size() const { return samples.empty() ? 0 : samples.back().end; }
};
using Batches = std::span<const Batch>;

/// Packs samples in order, by `TileSizes::batch_tokens`. That fixes the order of every sum.
[[nodiscard]] std::vector<Batch> make_batches(std::span<const Sample> samples, Index batch_tokens);

/// Calibration samples, of which the last batches take no part in any fit.
struct CalibrationBatches {
  std::vector<Batch> all;
  Index fitted_count = 0;
  /// Whether any group has held-out samples.
  bool any_held_out = false;

  [[nodiscard]] Range fitted() const { return {0, fitted_count}; }
  [[nodiscard]] Range held_out() const { return {fitted_count, std::ssize(all)}; }
  /// The parts that one of `groups` takes, which may be without samples.
  [[nodiscard]] CalibrationBatches share(int group, int groups) const;
};

/// Holds out `count` samples, spread evenly over all, and cuts both kinds into parts.
[[nodiscard]] CalibrationBatches hold_out(std::span<const Sample> samples, Index count,
                                          Index batch_tokens);
/// Whether `index` is one of `count` that are spread evenly over `size`, as those held out are.
[[nodiscard]] bool is_among_spread(Index index, Index size, Index count);

[[nodiscard]] Index widest(Batches batches);
[[nodiscard]] Index longest_sample(Batches batches);
[[nodiscard]] Index count_tokens(Batches batches);

}  // namespace shardpress
