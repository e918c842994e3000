// A left-looking blocked Cholesky factorization. LAPACK's would choose its own blocks by the number
// of threads; here every call's shape follows from the size of the matrix alone.

#include <cmath>

#include "device/cpu/operations.h"
#include "device/cpu/parallel.h"

namespace shardpress::cpu {
namespace {

constexpr Index kPanel = 48;
constexpr Index kRowsPerTask = 192;

struct alignas(64) Tile {
  float values[kRowsPerTask * kPanel];
};

bool factor_diagonal_block(Matrix block) {
  for (Index i = 0; i < block.rows; ++i) {
    for (Index j = 0; j <= i; ++j) {
      double rest = *block.at(i, j);
      for (Index k = 0; k < j; ++k) rest -= static_cast<double>(*block.at(i, k)) * *block.at(j, k);
      if (j == i && (rest <= 0 || !std::isfinite(rest))) return false;
      *block.at(i, j) = static_cast<float>(j == i ? std::sqrt(rest) : rest / *block.at(j, j));
    }
  }
  return true;
}

void invert_lower(Matrix lower, Matrix inverse) {
  for (Index i = 0; i < lower.rows; ++i) {
    double row[kPanel] = {};
    row[i] = 1;
    for (Index k = 0; k < i; ++k) {
      const double coupling = *lower.at(i, k);
      for (Index j = 0; j <= k; ++j) row[j] -= coupling * *inverse.at(k, j);
    }
    for (Index j = 0; j < lower.rows; ++j) {
      *inverse.at(i, j) = static_cast<float>(row[j] / *lower.at(i, i));
    }
  }
}

}  // namespace

bool cholesky(Matrix matrix, int threads) {
  const Index size = matrix.rows;
  for (Index begin = 0; begin < size; begin += kPanel) {
    const Range panel{begin, std::min(begin + kPanel, size)};
    const Matrix done = matrix.column_range({0, begin});
    const auto subtract_earlier_panels = [&](Range rows) {
      const Matrix part = matrix.row_range(rows).column_range(panel);
      if (begin > 0) {
        gemm({.a = done.row_range(rows),
              .b = done.row_range(panel),
              .c = part,
              .transpose_b = true,
              .alpha = -1,
              .beta = 1});
      }
      return part;
    };

    const Matrix diagonal = subtract_earlier_panels(panel);
    if (!factor_diagonal_block(diagonal)) return false;
    Tile inverse_values;
    const Matrix inverse{inverse_values.values, panel.size(), panel.size(), kPanel};
    invert_lower(diagonal, inverse);

    parallel_for(ceil_div(size - panel.end, kRowsPerTask), threads, [&](Index task) {
      const Index first = panel.end + task * kRowsPerTask;
      const Matrix part = subtract_earlier_panels({first, std::min(first + kRowsPerTask, size)});
      Tile copy_values;
      const Matrix copy{copy_values.values, part.rows, part.columns, kPanel};
      for (Index i = 0; i < part.rows; ++i) std::copy_n(part.at(i), part.columns, copy.at(i));
      gemm({.a = copy, .b = inverse, .c = part, .transpose_b = true});
    });
  }
  return true;
}

}  // namespace shardpress::cpu
