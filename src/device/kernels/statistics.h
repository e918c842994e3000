#pragma once

// Kernels that reduce the rows of weights, or activations, which are [features, tokens].

#include "device/kernels/teams.h"

namespace shardpress {

struct Fill {
  static constexpr bool kIsElementwise = true;

  Matrix values;
  float value;

  [[nodiscard]] Extent extent() const { return {values.rows, values.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index column, int lanes) const {
    Strip x;
    SHARDPRESS_EACH_LANE(l, lanes) { x[l] = value; }
    store(x, values.at(row, column), lanes);
  }
};

/// Adds up each column of a table of counts.
struct SumColumns {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  /// [rows, columns]
  const std::int32_t* counts;
  Index rows;
  Index columns;
  Index* sums;

  [[nodiscard]] Extent extent() const { return {columns, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index column, Team team) const {
    Index sum = 0;
    for (Index row = team.member(); row < rows; row += Team::kSize) {
      sum += counts[row * columns + column];
    }
    sum = team.sum(sum);
    if (team.member() == 0) sums[column] = sum;
  }
};

struct CountWeights {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  Matrix weights;
  /// [rows, 2]: the zeros, and the values that are not finite.
  std::int32_t* counts;

  [[nodiscard]] Extent extent() const { return {weights.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    const float* w = weights.at(row);
    std::int32_t zeros = 0;
    std::int32_t non_finite = 0;
    for (Index i = team.member(); i < weights.columns; i += Team::kSize) {
      zeros += w[i] == 0 ? 1 : 0;
      non_finite += is_finite(w[i]) ? 0 : 1;
    }
    zeros = team.sum(zeros);
    non_finite = team.sum(non_finite);
    if (team.member() != 0) return;
    counts[2 * row] = zeros;
    counts[2 * row + 1] = non_finite;
  }
};

/// What calibration knows of one feature. A NaN or an infinity shows in `squares`.
struct FeatureStatistic {
  double squares = 0;
  float largest = 0;
};

/// Adds a batch to each feature's sum of squares and largest magnitude.
struct ObserveFeatures {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;
  /// A fixed number of partial sums, so that the order of addition does not follow the SIMD width.
  static constexpr int kParts = 32;

  Operand input;
  FeatureStatistic* statistics;

  [[nodiscard]] Extent extent() const { return {input.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    constexpr int kOwnParts = kParts / Team::kSize;
    Strip squares{};
    Strip largest{};
    const auto add = [&](const Strip& x, int count) {
      SHARDPRESS_EACH_LANE(l, count) {
        squares[l] += x[l] * x[l];
        largest[l] = larger(largest[l], magnitude(x[l]));
      }
    };
    Index token = Index{team.member()} * kOwnParts;
    if (Team::kSize > 1 && input.precision == Precision::kBfloat16) {
      // A GPU needs many loads under way to reach its memory's speed.
      constexpr Index kAtOnce = 16;
      const auto* values = reinterpret_cast<const std::uint16_t*>(input.at(row));
      for (; token + (kAtOnce - 1) * kParts < input.columns; token += kAtOnce * kParts) {
        std::uint16_t bits[kAtOnce];
        SHARDPRESS_UNROLL for (Index i = 0; i < kAtOnce; ++i) bits[i] = values[token + i * kParts];
        SHARDPRESS_UNROLL for (const std::uint16_t each : bits) add({{bf16_to_float(each)}}, 1);
      }
    }
    for (; token < input.columns; token += kParts) {
      if (token + kOwnParts <= input.columns) {
        add(load(input, row, token, kOwnParts), kOwnParts);
      } else {
        const auto left = static_cast<int>(input.columns - token);
        add(load(input, row, token, left), left);
      }
    }

    FeatureStatistic total = team.member() == 0 ? statistics[row] : FeatureStatistic{};
    for (int part = 0; part < kOwnParts; ++part) {
      total.squares += squares[part];
      total.largest = larger(total.largest, largest[part]);
    }
    total = {team.sum(total.squares), team.max(total.largest)};
    if (team.member() == 0) statistics[row] = total;
  }
};

/// One token's logits over one tile of the vocabulary.
struct LogitSummary {
  float largest;
  /// The sum of exp(logit - largest).
  float mass;
  /// The same sum with each term weighted by (logit - the other model's logit).
  float weighted_gap;
  /// The target's logit if it lies in the tile, else 0.
  float target;
  /// The first token with the largest logit.
  std::int32_t best;
};

struct SummarizeLogits {
  Matrix logits;
  /// Another model's logits, or `logits` again.
  Matrix other;
  Index tile;
  /// The token id of the first row.
  Index first_id;
  const std::int32_t* targets;
  /// [tiles, tokens]
  LogitSummary* summaries;

  [[nodiscard]] Extent extent() const { return {ceil_div(logits.rows, tile), logits.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index index, Index token, int lanes) const {
    const Index begin = index * tile;
    const Index end = begin + tile < logits.rows ? begin + tile : logits.rows;
    float largest[kMaxLanes];
    std::int32_t best[kMaxLanes] = {};
    SHARDPRESS_EACH_LANE(l, lanes) { largest[l] = -INFINITY; }
    for (Index row = begin; row < end; ++row) {
      const float* x = logits.at(row, token);
      const auto id = static_cast<std::int32_t>(first_id + row);
      SHARDPRESS_EACH_LANE(l, lanes) {
        best[l] = x[l] > largest[l] ? id : best[l];
        largest[l] = larger(x[l], largest[l]);
      }
    }
    float mass[kMaxLanes] = {};
    float gap[kMaxLanes] = {};
    for (Index row = begin; row < end; ++row) {
      const float* x = logits.at(row, token);
      const float* y = other.at(row, token);
      SHARDPRESS_EACH_LANE(l, lanes) {
        const float term = exponential(x[l] - largest[l]);
        mass[l] += term;
        gap[l] += term * (x[l] - y[l]);
      }
    }
    for (int l = 0; l < lanes && l < kMaxLanes; ++l) {
      const Index row = targets[token + l] - first_id;
      const float target = begin <= row && row < end ? *logits.at(row, token + l) : 0;
      summaries[index * logits.columns + token + l] = {largest[l], mass[l], gap[l], target,
                                                       best[l]};
    }
  }
};

}  // namespace shardpress
