#pragma once

// Kernels that try many scales for a group of weights, a candidate to a lane, and keep the best.

#include "device/kernels/gptq.h"
#include "device/kernels/rounding.h"

namespace shardpress {

/// The scales to try: the min-max scale of a group's range, after clipping it by each factor.
struct ScaleCandidates {
  /// The number of candidates that are tried at once.
  static constexpr int kRound = 32;

  /// `count` factors, a multiple of `kRound`. With `may_flip`, a positive factor picks the scale's
  /// sign that puts the largest weight at the grid's longer end, and a negative one the other sign.
  const float* factors;
  int count;
  bool symmetric;
  bool may_flip;
  ScaleKind kind;
  /// The model's float type, to which scales are rounded.
  FloatType type;
  float global_scale;
  /// For `ScaleKind::kHalf`, with a unit for each block that has several groups.
  BlockScaling scaling = {};
  const Affine* units = nullptr;

  /// Above a minimum, the two ends are clipped by different factors, whose pairs form a lattice.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Affine fit_in_block(const Grid& grid, Span span, int index,
                                                           Affine unit) const {
    constexpr int kStride = 27;
    const float factor = magnitude(factors[index]);
    const float other = symmetric ? factor : factors[index * kStride % count];
    Affine wanted = BlockScaling::ideal(grid, span.low * factor, span.high * other);
    if (factors[index] < 0) wanted.scale = -wanted.scale;
    return scaling.storable(wanted, unit);
  }

  [[nodiscard]] SHARDPRESS_HOST_DEVICE Affine fit(const Grid& grid, Span span, int index,
                                                  Affine unit) const {
    if (kind == ScaleKind::kHalf) return fit_in_block(grid, span, index, unit);
    const float factor = magnitude(factors[index]);
    if (!symmetric) return grid.fit_asymmetric(span.low * factor, span.high * factor, type);
    const float scale = grid.fit_scale(span.largest() * factor, type, kind, global_scale);
    const bool flips = may_flip && (span.high > -span.low) == (factors[index] > 0);
    return {flips ? -scale : scale, 0};
  }

  /// The first candidate with the least loss. `measure(scale, zero_point)` returns the losses of
  /// this member's share of a round.
  template <class Team, class Measure>
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Affine best(const Grid& grid, Index group, Span span,
                                                   Team team, const Measure& measure) const {
    const Affine unit = scaling.groups > 1 ? units[group / scaling.groups] : Affine{0, 0};
    constexpr int kOwn = kRound / Team::kSize;
    // Losses order as their bits do, with NaN last, so one maximum finds both loss and index.
    Index most = -(Index{1} << 62);
    for (int first = team.member() * kOwn; first < count; first += kRound) {
      Strip scale;
      Strip zero_point;
      for (int l = 0; l < kOwn; ++l) {
        const Affine affine = fit(grid, span, first + l, unit);
        scale[l] = affine.scale;
        zero_point[l] = affine.zero_point;
      }
      const Strip loss = measure(scale, zero_point);
      for (int l = 0; l < kOwn; ++l) {
        const Index key = -(Index{bits_of(loss[l])} * count + first + l);
        most = key > most ? key : most;
      }
    }
    return fit(grid, span, static_cast<int>(-team.max(most) % count), unit);
  }
};

/// Gives each group the scale with the least sum of squared errors, each weighted by its column's
/// importance.
struct WeighScales {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  Matrix weights;
  const float* importance;
  ScaleCandidates candidates;
  TiledScales scales;

  [[nodiscard]] Extent extent() const { return {weights.rows * scales.groups, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index group, Team team) const {
    constexpr int kOwn = ScaleCandidates::kRound / Team::kSize;
    const Index first = group % scales.groups * scales.group_size;
    const float* w = weights.at(group / scales.groups, first);
    Span span{0, 0};
    for (Index i = 0; i < scales.group_size; ++i) {
      span = {smaller(span.low, w[i]), larger(span.high, w[i])};
    }
    const Affine best = candidates.best(
        scales.grid, group, span, team, [&](const Strip& scale, const Strip& zero_point) {
          Strip loss{};
          with_constant(scales.grid.decoding(scales.type), [&](Decoding known) {
            for (Index i = 0; i < scales.group_size; ++i) {
              const float value = w[i];
              const float weight = importance[first + i];
              SHARDPRESS_EACH_LANE(l, kOwn) {
                const float error =
                    value - scales.grid.rounded(value, {scale[l], zero_point[l]}, known);
                loss[l] += weight * error * error;
              }
            }
          });
          return loss;
        });
    if (team.member() == 0) scales.affines[group] = best;
  }
};

/// Gives each row the scale for one group with which `GptqBlock` will add the least error to the
/// layer's output, by simulating that kernel with every candidate.
struct SearchGptqScales {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;
  static constexpr int kLargestGroup = GptqBlock::kMostColumns;

  /// The GPTQ step that will be launched next. Its block is one whole group.
  GptqBlock step;
  /// Laid out as `step.tiles`: how far the earlier blocks' errors move each weight of this block.
  Matrix shifts;
  ScaleCandidates candidates;

  [[nodiscard]] Extent extent() const { return {step.scales.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    const Index lane = row % step.tiles.columns;
    const Index top = row / step.tiles.columns * step.factor.rows + step.block.begin;
    Span span{0, 0};
    for (Index j = 0; j < step.block.size(); ++j) {
      const float w = *step.tiles.at(top + j, lane);
      const float value = stays(w) ? w : w + *shifts.at(top + j, lane);
      span = {smaller(span.low, value), larger(span.high, value)};
    }
    const TiledScales& scales = step.scales;
    const Index group = row * scales.groups + step.order[step.block.begin] / scales.group_size;
    const Affine best = candidates.best(
        scales.grid, group, span, team, [&](const Strip& scale, const Strip& zero_point) {
          return simulate_gptq<ScaleCandidates::kRound / Team::kSize>(top, lane, scale, zero_point);
        });
    if (team.member() == 0) scales.affines[group] = best;
  }

  [[nodiscard]] SHARDPRESS_HOST_DEVICE bool stays(float weight) const {
    return !step.moves || (step.keep_zeros && weight == 0);
  }

  /// Carries one column's errors into the first `count` sums of a panel.
  template <int kPanel, int kOwn>
  SHARDPRESS_HOST_DEVICE static void carry(const float (&errors)[kOwn], const float* couplings,
                                           int count, float (&sums)[kPanel][kOwn]) {
    SHARDPRESS_UNROLL for (int p = 0; p < count; ++p) {
      const float coupling = couplings[p];
      for (int l = 0; l < kOwn; ++l) sums[p][l] += errors[l] * coupling;
    }
  }

  /// Rounds one weight with each candidate, and adds what that costs to `loss`.
  template <int kOwn>
  SHARDPRESS_HOST_DEVICE void round_weight(float w, float pivot, const float (&sums)[kOwn],
                                           const Strip& scale, const Strip& zero_point,
                                           float (&errors)[kOwn], Strip& loss) const {
    const Grid grid = step.scales.grid;
    const float share = stays(w) ? 0.0F : 1.0F;
    with_constant(grid.decoding(step.scales.type), [&](Decoding known) {
      SHARDPRESS_EACH_LANE(l, kOwn) {
        const float target = w + share * (sums[l] / pivot);
        const float error = w - grid.rounded(target, {scale[l], zero_point[l]}, known);
        const float term = error * pivot + sums[l];
        errors[l] = error;
        loss[l] += term * term;
      }
    });
  }

  template <int kOwn>
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Strip simulate_gptq(Index top, Index lane,
                                                           const Strip& scale,
                                                           const Strip& zero_point) const {
    const Index size = step.block.size();
    // A GPU thread has one candidate and its errors in slow memory, so it reads each for a panel of
    // columns. The order of each sum is the same for any panel.
    constexpr int kPanel = kOwn == 1 ? 16 : 1;
    float errors[kLargestGroup][kOwn];
    Strip loss{};
    for (Index end = size; end > 0; end -= kPanel) {
      const Index first = end > kPanel ? end - kPanel : 0;
      const auto couplings_of = [&](Index i) {
        return step.factor.at(step.block.begin + i, step.block.begin + first);
      };
      float sums[kPanel][kOwn] = {};
      SHARDPRESS_UNROLL for (int p = 0; p < kPanel; ++p) {
        if (first + p >= end) continue;
        for (float& each : sums[p]) each = *step.errors.at(top + first + p, lane);
      }
      for (Index i = size - 1; i >= end; --i) carry(errors[i], couplings_of(i), kPanel, sums);
      SHARDPRESS_UNROLL for (int p = kPanel - 1; p >= 0; --p) {
        const Index j = first + p;
        if (j >= end) continue;
        round_weight(*step.tiles.at(top + j, lane), couplings_of(j)[p], sums[p], scale, zero_point,
                     errors[j], loss);
        carry(errors[j], couplings_of(j), p, sums);
      }
    }
    return loss;
  }
};

}  // namespace shardpress
