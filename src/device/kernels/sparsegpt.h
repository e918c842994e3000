#pragma once

// Kernels of SparseGPT, which is GPTQ's loop with zero as the only value to round to. A weight's
// score is its size, once earlier errors have moved it, times its pivot in the Hessian's factor.

#include "device/kernels/gptq.h"

namespace shardpress {

/// Computes SparseGPT's pruning scores for one block of columns.
struct ScoreBlock {
  /// The weights, laid out by `TransposeTiles`.
  Matrix tiles;
  /// Laid out as `tiles`: how far the earlier blocks' errors move each weight.
  Matrix shifts;
  Matrix factor;
  Range block;
  /// [rows, the block's columns in the order of their visits]
  Matrix scores;

  [[nodiscard]] Extent extent() const { return {scores.rows, scores.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index first, int lanes) const {
    const Index origin = row / tiles.columns * factor.rows;
    const Index lane = row % tiles.columns;
    for (Index visit = first; visit < first + lanes; ++visit) {
      const Index j = block.end - 1 - visit;
      const float moved = *tiles.at(origin + j, lane) + *shifts.at(origin + j, lane);
      *scores.at(row, visit) = magnitude(moved) * *factor.at(j, j);
    }
  }
};

/// Prunes one block of columns, from the last to the first, and moves the weights that are kept.
struct PruneBlock {
  static constexpr int kLongestPeriod = 32;

  /// `tiles`, `errors`, `factor` and `block` mean what they do in `GptqBlock`.
  Matrix tiles;
  Matrix errors;
  Matrix factor;
  Range block;
  /// Laid out as `ScoreBlock`'s scores, and 0 where a weight is to be pruned. Not read for N:M.
  Matrix marks;
  /// N and M of N:M sparsity, where M divides the block's size; both 0 for unstructured pruning.
  int kept;
  int period;

  [[nodiscard]] Extent extent() const { return {tiles.rows / factor.rows, tiles.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index tile, Index first, int lanes) const {
    const Index origin = tile * factor.rows;
    const int length = period > 0 ? period : 1;
    Strip keeps[kLongestPeriod];
    for (Index end = block.end; end > block.begin; end -= length) {
      const Index begin = end - length;
      for (Index j = begin; j < end; ++j) {
        float* carried = errors.at(origin + j, first);
        Strip sum = load(carried, lanes);
        add_coupled(sum, errors, origin, first, lanes, {end, block.end}, factor.at(0, j),
                    factor.stride);
        SHARDPRESS_EACH_LANE(l, lanes) { carried[l] = sum[l]; }
      }
      if (period > 0) {
        choose(origin, begin, first, lanes, keeps);
      } else {
        for (int l = 0; l < lanes && l < kMaxLanes; ++l) {
          const Index row = tile * tiles.columns + first + l;
          keeps[0][l] = row < marks.rows ? *marks.at(row, block.end - end) : 0;
        }
      }
      for (Index j = end - 1; j >= begin; --j) {
        float* w = tiles.at(origin + j, first);
        float* error = errors.at(origin + j, first);
        Strip sum = load(error, lanes);
        add_coupled(sum, errors, origin, first, lanes, {j + 1, end}, factor.at(0, j),
                    factor.stride);
        const float pivot = *factor.at(j, j);
        const Strip& keep = keeps[j - begin];
        SHARDPRESS_EACH_LANE(l, lanes) {
          const float moved = w[l] + sum[l] / pivot;
          const float value = keep[l] != 0 ? moved : 0.0F;
          error[l] = w[l] - value;
          w[l] = value;
        }
      }
    }
  }

  /// Marks the highest scores of a period. Of equal scores, the first to be visited is pruned.
  SHARDPRESS_HOST_DEVICE void choose(Index origin, Index begin, Index first, int lanes,
                                     Strip* keeps) const {
    Strip scores[kLongestPeriod];
    Strip* shifts = keeps;
    for (int j = period - 1; j >= 0; --j) {
      Strip sum = load(errors.at(origin + begin + j, first), lanes);
      for (int i = period - 1; i > j; --i) {
        const float coupling = *factor.at(begin + i, begin + j);
        SHARDPRESS_EACH_LANE(l, lanes) { sum[l] -= shifts[i][l] * coupling; }
      }
      const float* w = tiles.at(origin + begin + j, first);
      const float pivot = *factor.at(begin + j, begin + j);
      SHARDPRESS_EACH_LANE(l, lanes) {
        shifts[j][l] = sum[l] / pivot;
        scores[j][l] = magnitude(w[l] + shifts[j][l]) * pivot;
      }
    }
    for (int j = 0; j < period; ++j) {
      Strip better{};
      for (int i = 0; i < j; ++i) {
        SHARDPRESS_EACH_LANE(l, lanes) { better[l] += scores[i][l] >= scores[j][l] ? 1.0F : 0.0F; }
      }
      for (int i = j + 1; i < period; ++i) {
        SHARDPRESS_EACH_LANE(l, lanes) { better[l] += scores[i][l] > scores[j][l] ? 1.0F : 0.0F; }
      }
      const auto places = static_cast<float>(kept);
      SHARDPRESS_EACH_LANE(l, lanes) { keeps[j][l] = better[l] < places ? 1.0F : 0.0F; }
    }
  }
};

}  // namespace shardpress
