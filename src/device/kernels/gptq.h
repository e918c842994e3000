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

  /// Quantizes and dequantizes the values of a column of one group, in the rows from `first_row`
  /// on.
  SHARDPRESS_HOST_DEVICE void round(Strip& values, Index first_row, Index number, int lanes) const {
    Strip scale;
    Strip zero_point;
    const Affine* group = affines + number;
    SHARDPRESS_EACH_LANE(l, lanes) {
      const Index row = first_row + l;
      const Affine affine = group[(row < rows ? row : rows - 1) * groups];
      scale[l] = affine.scale;
      zero_point[l] = affine.zero_point;
    }
    with_constant(grid.decoding(type), [&](Decoding known) {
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
///
/// It takes a panel of columns at a time. On a GPU the panel's sums are in registers, and its
/// columns of L in shared memory. No sum's order depends on the panel's width.
struct GptqBlock {
  static constexpr Teamwork kTeamwork = Teamwork::kAcrossLanes;
  static constexpr int kMostColumns = 128;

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
  /// Unless null, each row's entry gains the block's share of (w - q) H (w - q)', with `ridge`
  /// taken off H's diagonal again.
  double* losses = nullptr;
  const float* ridge = nullptr;

  /// The `kWidth` columns before `end`, as far as they lie in the block.
  template <int kWidth>
  struct alignas(16) Panel {
    /// Those columns of L, from the panel's first row to the block's last.
    float couplings[kMostColumns + kWidth][kWidth];
    float ridge[kWidth];
    std::int32_t groups[kWidth];
  };

  [[nodiscard]] Extent extent() const { return {tiles.rows / factor.rows, tiles.columns}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index tile, Index first, int lanes, Team team) const {
    SHARDPRESS_SHARED Panel<Team::kPanel> panel;
    Strip loss{};
    for (Index end = block.end; end > block.begin; end -= Team::kPanel) {
      team.meet();
      fill(panel, end - Team::kPanel, team);
      team.meet();
      if (lanes == kMaxLanes) {  // With a constant count, strips can stay in registers.
        solve(panel, end - Team::kPanel, tile, first, kMaxLanes, loss);
      } else if (lanes > 0) {
        solve(panel, end - Team::kPanel, tile, first, lanes, loss);
      }
    }
    const Index row = tile * tiles.columns + first;
    for (int l = 0; losses != nullptr && l < lanes && l < kMaxLanes && row + l < scales.rows; ++l)
      losses[row + l] += loss[l];
  }

  template <int kWidth, class Team>
  SHARDPRESS_HOST_DEVICE void fill(Panel<kWidth>& panel, Index start, Team team) const {
    const auto height = static_cast<int>(block.end - start);
    for (int entry = team.member(); entry < height * kWidth; entry += Team::kSize) {
      const int i = entry / kWidth;
      const int k = entry % kWidth;
      panel.couplings[i][k] =
          k <= i && start + k >= block.begin ? *factor.at(start + i, start + k) : 0;
    }
    for (int k = team.member(); k < kWidth; k += Team::kSize) {
      if (start + k < block.begin) continue;
      panel.ridge[k] = ridge != nullptr ? ridge[start + k] : 0;
      panel.groups[k] = order[start + k] / static_cast<std::int32_t>(scales.group_size);
    }
  }

  // Nothing is stored before the end, so that a GPU can issue the loads long before their use.
  template <int kWidth>
  SHARDPRESS_HOST_DEVICE void solve(const Panel<kWidth>& panel, Index start, Index tile,
                                    Index first, int lanes, Strip& loss) const {
    const Index top = tile * factor.rows + start;
    const auto least = static_cast<int>(start < block.begin ? block.begin - start : 0);
    Strip sums[kWidth];
    Strip w[kWidth];
    SHARDPRESS_UNROLL for (int k = 0; k < kWidth; ++k) {
      sums[k] = load(errors.at(top + (k < least ? least : k), first), lanes);
      w[k] = load(tiles.at(top + (k < least ? least : k), first), lanes);
    }
    for (auto i = static_cast<int>(block.end - start) - 1; i >= kWidth; --i)
      spread(load(errors.at(top + i, first), lanes), panel.couplings[i], kWidth, lanes, sums);

    const float kept = keep_zeros ? 0.0F : NAN;  // No weight equals NaN.
    SHARDPRESS_UNROLL for (int k = kWidth - 1; k >= 0; --k) {
      const int column = k < least ? least : k;
      const float pivot = panel.couplings[column][column];
      Strip target{};
      SHARDPRESS_EACH_LANE(l, lanes) {
        const float moved = w[k][l] == kept ? 0.0F : w[k][l] + sums[k][l] / pivot;
        target[l] = moves ? moved : w[k][l];
      }
      Strip error = target;
      scales.round(error, tile * tiles.columns + first, panel.groups[column], lanes);
      SHARDPRESS_EACH_LANE(l, lanes) {
        error[l] = w[k][l] - error[l];
        const float term = error[l] * pivot + sums[k][l];
        loss[l] += k < least ? 0.0F : term * term - panel.ridge[column] * error[l] * error[l];
        w[k][l] = target[l];
        sums[k][l] = error[l];
      }
      spread(error, panel.couplings[k], k, lanes, sums);
    }
    SHARDPRESS_UNROLL for (int k = 0; k < kWidth; ++k) {
      if (k < least) continue;
      store(sums[k], errors.at(top + k, first), lanes);
      store(w[k], tiles.at(top + k, first), lanes);
    }
  }

  /// Adds one column's errors to the first `count` sums.
  template <int kWidth>
  SHARDPRESS_HOST_DEVICE static void spread(const Strip& error, const float (&couplings)[kWidth],
                                            int count, int lanes, Strip (&sums)[kWidth]) {
    SHARDPRESS_UNROLL for (int k = 0; k < kWidth; ++k) {
      if (k >= count) continue;
      SHARDPRESS_EACH_LANE(l, lanes) { sums[k][l] += error[l] * couplings[k]; }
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
      if (scales.affines != nullptr)
        scales.round(best, tile * tiles.columns + first, j / scales.group_size, lanes);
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
