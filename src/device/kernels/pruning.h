#pragma once

// Kernels that prune weights, which are [outputs, inputs]. Scores are never negative, so they order
// as their bits do. Of equal scores, the lowest index is pruned first.

#include "device/kernels/teams.h"

namespace shardpress {

/// score = |weight| * the importance of its column.
struct ScoreWeights {
  Matrix weights;
  const float* importance;
  Matrix scores;

  [[nodiscard]] Extent extent() const { return {weights.rows, weights.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index column, int lanes) const {
    const float* w = weights.at(row, column);
    float* score = scores.at(row, column);
    SHARDPRESS_EACH_LANE(l, lanes) { score[l] = magnitude(w[l]) * importance[column + l]; }
  }
};

/// Prunes all scores of a row whose bits are below `bits`, and the first `ties` that equal it.
struct Threshold {
  std::uint32_t bits;
  std::int32_t ties;
};

/// Finds the threshold that prunes `count` weights of each row, one bit at a time.
struct FindRowThresholds {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  Matrix scores;
  std::int32_t count;
  Threshold* thresholds;

  [[nodiscard]] Extent extent() const { return {scores.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    const float* score = scores.at(row);
    Threshold threshold{0, count};
    for (std::uint32_t bit = 1U << 30; bit != 0; bit >>= 1) {
      const auto trial = static_cast<std::int32_t>(threshold.bits | bit);
      std::int32_t below = 0;
      for (Index i = team.member(); i < scores.columns; i += Team::kSize) {
        below += static_cast<std::int32_t>(bits_of(score[i])) < trial ? 1 : 0;
      }
      below = team.sum(below);
      if (below <= count) threshold = {threshold.bits | bit, count - below};
    }
    if (team.member() == 0) thresholds[row] = threshold;
  }
};

/// The state of a radix select, which finds a pruning threshold's bits a byte at a time.
struct RadixSelection {
  static constexpr Index kBins = 256;

  Index bits;
  /// How many scores are still to be pruned, of those that begin with the bytes settled so far.
  Index left;
};

/// Each row's histogram of the byte at `shift`, over the scores that begin with the settled bytes.
struct CountScoreBytes {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  Matrix scores;
  const RadixSelection* selection;
  int shift;
  /// [rows, kBins]
  std::int32_t* counts;

  [[nodiscard]] Extent extent() const { return {scores.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    std::int32_t* bins = counts + row * RadixSelection::kBins;
    for (Index bin = team.member(); bin < RadixSelection::kBins; bin += Team::kSize) bins[bin] = 0;
    team.meet();
    const auto prefix = static_cast<std::uint32_t>(selection->bits);
    for (Index i = team.member(); i < scores.columns; i += Team::kSize) {
      const std::uint32_t bin = (bits_of(*scores.at(row, i)) ^ prefix) >> shift;
      if (bin < RadixSelection::kBins) team.increment(bins[bin]);
    }
  }
};

/// Settles the byte at `shift` from the histograms of all ranks.
struct SettleByte {
  /// [ranks, kBins]
  const Index* histograms;
  int ranks;
  int shift;
  RadixSelection* selection;

  [[nodiscard]] static Extent extent() { return {1, 1}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index /*lane*/, int /*lanes*/) const {
    Index left = selection->left;
    Index bin = 0;
    for (; bin + 1 < RadixSelection::kBins; ++bin) {
      Index count = 0;
      for (int rank = 0; rank < ranks; ++rank)
        count += histograms[rank * RadixSelection::kBins + bin];
      if (count > left) break;
      left -= count;
    }
    *selection = {selection->bits | (bin << shift), left};
  }
};

/// Turns a finished radix select into a threshold for each row. Ties are pruned in the order of
/// ranks and rows. The counts and histograms are those of the last byte.
struct DealTies {
  const RadixSelection* selection;
  const Index* histograms;
  int rank;
  const std::int32_t* counts;
  Index rows;
  Threshold* thresholds;

  [[nodiscard]] static Extent extent() { return {1, 1}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index /*lane*/, int /*lanes*/) const {
    const auto bits = static_cast<std::uint32_t>(selection->bits);
    const Index bin = bits % RadixSelection::kBins;
    Index left = selection->left;
    for (int peer = 0; peer < rank; ++peer) left -= histograms[peer * RadixSelection::kBins + bin];
    for (Index row = 0; row < rows; ++row) {
      const Index ties = counts[row * RadixSelection::kBins + bin];
      const Index wanted = left > 0 ? left : 0;
      thresholds[row] = {bits, static_cast<std::int32_t>(wanted < ties ? wanted : ties)};
      left -= ties;
    }
  }
};

struct ApplyThresholds {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  Matrix weights;
  Matrix scores;
  const Threshold* thresholds;

  [[nodiscard]] Extent extent() const { return {weights.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    float* w = weights.at(row);
    const float* score = scores.at(row);
    const Threshold limit = thresholds[row];
    for (Index i = team.member(); i < weights.columns; i += Team::kSize) {
      w[i] = bits_of(score[i]) < limit.bits ? 0.0F : w[i];
    }
    if (limit.ties == 0) return;
    team.meet();

    // Ties go in order, so here each member takes a run of the row.
    const Index begin = weights.columns * team.member() / Team::kSize;
    const Index end = weights.columns * (team.member() + 1) / Team::kSize;
    std::int32_t own = 0;
    for (Index i = begin; i < end; ++i) own += bits_of(score[i]) == limit.bits ? 1 : 0;
    std::int32_t ties = limit.ties - team.sum_before(own);
    for (Index i = begin; i < end && ties > 0; ++i) {
      if (bits_of(score[i]) != limit.bits) continue;
      w[i] = 0;
      --ties;
    }
  }
};

/// N:M sparsity: keeps the weights with the `kept` highest scores of every `period` in a row.
struct ApplyPattern {
  Matrix weights;
  Matrix scores;
  Index kept;
  Index period;

  [[nodiscard]] Extent extent() const { return {weights.rows, weights.columns / period}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index first, int lanes) const {
    for (Index group = first; group < first + lanes; ++group) {
      float* w = weights.at(row, group * period);
      const float* score = scores.at(row, group * period);
      for (Index i = 0; i < period; ++i) {
        Index better = 0;
        for (Index j = 0; j < i; ++j) better += score[j] > score[i] ? 1 : 0;
        for (Index j = i + 1; j < period; ++j) better += score[j] >= score[i] ? 1 : 0;
        w[i] = float_from(bits_of(w[i]) & (better < kept ? ~0U : 0U));
      }
    }
  }
};

}  // namespace shardpress
