#pragma once

// Kernels of GPTQ. Weights are [outputs, inputs].

#include "device/kernels/teams.h"
#include "quant/grid.h"

namespace shardpress {

struct ReadDiagonal {
  Matrix matrix;
  float* diagonal;

  [[nodiscard]] Extent extent() const { return {1, matrix.rows}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index first, int lanes) const {
    for (Index i = first; i < first + lanes; ++i) diagonal[i] = *matrix.at(i, i);
  }
};

/// Reorders a symmetric matrix into some rows of a lower triangle, and gives it a new diagonal.
struct PermuteSymmetric {
  Matrix input;
  Matrix output;
  /// For each index of the output, the index of the input that it comes from.
  const std::int32_t* order;
  const float* diagonal;
  /// The row of the whole permuted matrix at which `output` starts.
  Index first_row = 0;

  [[nodiscard]] Extent extent() const { return {output.rows, output.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index own_row, Index first, int lanes) const {
    const Index row = first_row + own_row;
    const float* x = input.at(order[row]);
    float* y = output.at(own_row);
    for (Index column = first; column < first + lanes; ++column) {
      y[column] = column < row ? x[order[column]] : (column == row ? diagonal[row] : 0);
    }
  }
};

/// Sets `*unsound` to 1 if a factorization failed or a pivot is mere rounding error, else to 0.
struct CheckPivots {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;
  /// A pivot below this share of its diagonal entry is what rounding left of a zero.
  static constexpr double kLeastPivot = 1e-6;

  Matrix factor;
  /// The diagonal of the matrix that was factored.
  const float* diagonal;
  const std::int32_t* failed;
  Index* unsound;

  [[nodiscard]] static Extent extent() { return {1, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Team team) const {
    std::int32_t bad = *failed != 0 ? 1 : 0;
    for (Index i = team.member(); i < factor.rows && bad == 0; i += Team::kSize) {
      const double root = *factor.at(i, i);
      bad = root * root > kLeastPivot * diagonal[i] ? 0 : 1;
    }
    bad = team.max(bad);
    if (team.member() == 0) *unsound = bad;
  }
};

/// Copies between weights and their tiles as GPTQ holds them: each tile transposed to
/// [inputs in `order`, tile], one below the other, the last padded with zeros.
struct TransposeTiles {
  Matrix weights;
  Matrix tiles;
  /// The order of the input columns; null keeps them as they are.
  const std::int32_t* order;
  bool to_tiles;

  /// A lane moves this many weights of one column, which fill a cache line of a tile.
  static constexpr Index kRun = 16;

  [[nodiscard]] Extent extent() const {
    return {tiles.rows / weights.columns * ceil_div(tiles.columns, kRun), weights.columns};
  }

  SHARDPRESS_HOST_DEVICE void operator()(Index run, Index first, int lanes) const {
    const Index runs = (tiles.columns + kRun - 1) / kRun;
    const Index tile = run / runs;
    const Index begin = run % runs * kRun;
    const Index count = tiles.columns - begin < kRun ? tiles.columns - begin : kRun;
    const Index top = tile * tiles.columns + begin;
    for (Index place = first; place < first + lanes; ++place) {
      const Index column = order != nullptr ? order[place] : place;
      float* line = tiles.at(tile * weights.columns + place, begin);
      for (Index i = 0; i < count; ++i) {
        const bool exists = top + i < weights.rows;
        if (to_tiles) {
          line[i] = exists ? *weights.at(top + i, column) : 0;
        } else if (exists) {
          *weights.at(top + i, column) = line[i];
        }
      }
    }
  }
};

/// Adds to `sum` the rows of `values` from `rows.end - 1` down to `rows.begin`, each times its
/// entry of `couplings`, which lie `step` apart.
SHARDPRESS_HOST_DEVICE inline void add_coupled(Strip& sum, const Matrix& values, Index origin,
                                               Index first, int lanes, Range rows,
                                               const float* couplings, Index step) {
  for (Index i = rows.end - 1; i >= rows.begin; --i) {
    const float* value = values.at(origin + i, first);
    const float coupling = couplings[i * step];
    SHARDPRESS_EACH_LANE(l, lanes) { sum[l] += value[l] * coupling; }
  }
}

/// The scales of a matrix, as the kernels that work on its tiles need them.
struct TiledScales {
  /// [rows, groups]
  Affine* affines;
  /// The number of weight rows, without the last tile's padding.
  Index rows;
  Index groups;
  Index group_size;
  Grid grid;
  FloatType type;

  /// Quantizes and dequantizes the values of one column, in the rows from `first_row` on.
  SHARDPRESS_HOST_DEVICE void round(Strip& values, Index first_row, Index column, int lanes) const {
    Strip scale;
    Strip zero_point;
    const Affine* group = affines + column / group_size;
    SHARDPRESS_EACH_LANE(l, lanes) {
      const Index row = first_row + l;
      const Affine affine = group[(row < rows ? row : rows - 1) * groups];
      scale[l] = affine.scale;
      zero_point[l] = affine.zero_point;
    }
    with_constant(type, [&](FloatType known) {
      SHARDPRESS_EACH_LANE(l, lanes) {
        values[l] = grid.rounded(values[l], {scale[l], zero_point[l]}, known);
      }
    });
  }
};

/// Solves a block of a triangular system, a weight row to a lane: x L = b from the last column to
/// the first, or x L' = b from the first to the last.
struct SubstituteBlock {
  /// Laid out by `TransposeTiles`. The block holds b, less what the other blocks account for.
  Matrix input;
  /// The solution x, laid out by `TransposeTiles`. May be `input` itself.
  Matrix output;
  Matrix factor;
  Range block;
  bool transposed;

  [[nodiscard]] Extent extent() const { return {input.rows / factor.rows, input.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index tile, Index first, int lanes) const {
    const Index origin = tile * factor.rows;
    for (Index step = 0; step < block.size(); ++step) {
      const Index j = transposed ? block.begin + step : block.end - 1 - step;
      Strip sum{};
      if (transposed) {
        add_coupled(sum, output, origin, first, lanes, {block.begin, j}, factor.at(j), 1);
      } else {
        add_coupled(sum, output, origin, first, lanes, {j + 1, block.end}, factor.at(0, j),
                    factor.stride);
      }
      const float* b = input.at(origin + j, first);
      float* x = output.at(origin + j, first);
      const float pivot = *factor.at(j, j);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] = (b[l] - sum[l]) / pivot; }
    }
  }
};

/// GPTQ's loop over one block of columns, from the last to the first, a weight row to a lane.
///
/// With the Hessian H = L L', column j is rounded from w_j + sum over i > j of (w_i - q_i) L_ij /
/// L_jj. That equals the textbook update, and needs no inverse.
struct GptqBlock {
  /// Laid out by `TransposeTiles`. Each weight becomes the value to round in its place.
  Matrix tiles;
  /// Laid out as `tiles`. The block holds the sum over later blocks on entry, and w - q on return.
  Matrix errors;
  Matrix factor;
  Range block;
  const std::int32_t* order;
  TiledScales scales;
  /// Whether zeros were pruned, and so must stay.
  bool keep_zeros;
  /// If false, no weight gets GPTQ's update, and only the rounding errors are computed.
  bool moves;

  [[nodiscard]] Extent extent() const { return {tiles.rows / factor.rows, tiles.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index tile, Index first, int lanes) const {
    const Index origin = tile * factor.rows;
    for (Index j = block.end - 1; j >= block.begin; --j) {
      float* w = tiles.at(origin + j, first);
      float* error = errors.at(origin + j, first);
      Strip target = load(w, lanes);
      if (moves) {
        Strip sum = load(error, lanes);
        add_coupled(sum, errors, origin, first, lanes, {j + 1, block.end}, factor.at(0, j),
                    factor.stride);
        const float pivot = *factor.at(j, j);
        const float kept = keep_zeros ? 0.0F : NAN;  // No weight equals NaN.
        SHARDPRESS_EACH_LANE(l, lanes) {
          const float moved = w[l] + sum[l] / pivot;
          target[l] = w[l] == kept ? 0.0F : moved;
        }
      }
      Strip rounded = target;
      scales.round(rounded, tile * tiles.columns + first, order[j], lanes);
      SHARDPRESS_EACH_LANE(l, lanes) {
        error[l] = w[l] - rounded[l];
        w[l] = target[l];
      }
    }
  }
};

/// A pass of coordinate descent over one block of columns, a weight row to a lane: each weight in
/// turn takes the value that leaves the least error, given all the others.
struct DescendBlock {
  /// The compressed weights, laid out by `TransposeTiles` without reordering.
  Matrix tiles;
  /// The target weights minus the compressed ones, laid out as `tiles`.
  Matrix errors;
  /// The Hessian times the errors, laid out as `tiles`. The block's part is overwritten.
  Matrix slopes;
  /// Optional, and laid out as `tiles`. Its zeros mark the pruned weights, which do not change.
  Matrix pruned;
  /// The full symmetric Hessian, with both triangles filled.
  Matrix hessian;
  /// What damping adds to each diagonal entry of the Hessian.
  const float* ridge;
  Range block;
  /// The grid to round to. With null `affines`, weights are not quantized.
  TiledScales scales;

  [[nodiscard]] Extent extent() const { return {tiles.rows / hessian.rows, tiles.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index tile, Index first, int lanes) const {
    const Index origin = tile * hessian.rows;
    for (Index j = block.begin; j < block.end; ++j) {
      float* w = tiles.at(origin + j, first);
      float* error = errors.at(origin + j, first);
      // Once used, a row of the slopes holds how that column's errors changed.
      float* change = slopes.at(origin + j, first);
      Strip slope = load(change, lanes);
      add_coupled(slope, slopes, origin, first, lanes, {block.begin, j}, hessian.at(j), 1);
      const float damping = ridge[j];
      const float curvature = *hessian.at(j, j) + damping;
      Strip best;
      SHARDPRESS_EACH_LANE(l, lanes) {
        best[l] = w[l] + (slope[l] + damping * error[l]) / curvature;
      }
      if (scales.affines != nullptr) scales.round(best, tile * tiles.columns + first, j, lanes);
      if (pruned.data != nullptr) {
        const float* mark = pruned.at(origin + j, first);
        SHARDPRESS_EACH_LANE(l, lanes) { best[l] = mark[l] == 0 ? w[l] : best[l]; }
      }
      SHARDPRESS_EACH_LANE(l, lanes) {
        change[l] = w[l] - best[l];
        error[l] += change[l];
        w[l] = best[l];
      }
    }
  }
};

}  // namespace shardpress
