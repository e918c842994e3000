// Checks of GEMM and the Cholesky factorization.

#include <fmt/format.h>

#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

// a * b', whose sums run along rows.
Table plain_gemm(const Table& a, const Table& b) {
  return {a.rows, b.rows, [&](Index i, Index j) {
            double sum = 0;
            for (Index k = 0; k < a.columns; ++k) sum += a(i, k) * b(j, k);
            return sum;
          }};
}

// All the GEMMs go in one call, which a GPU spreads over its streams.
void check_gemms(Trial& trial, Precision precision, Index rows, Index columns, Index depth) {
  std::vector<DeviceTable> operands;
  std::vector<DeviceTable> results;
  std::vector<Gemm> gemms;
  std::vector<Table> expected;
  for (const auto& [alpha, beta] : {std::pair{1.0F, 0.0F}, {-0.75F, 1.0F}, {0.5F, -1.5F}}) {
    for (const int transposes : {0, 1, 2, 3}) {
      Gemm& problem = gemms.emplace_back(Gemm{.transpose_a = transposes % 2 == 1,
                                              .transpose_b = transposes >= 2,
                                              .alpha = alpha,
                                              .beta = beta});
      const Table a = trial.random(rows, depth).rounded(precision);
      const Table b = trial.random(columns, depth).rounded(precision);
      const Table c = trial.random(rows, columns);
      operands.push_back(trial.matrix(problem.transpose_a ? a.transposed() : a, precision));
      problem.a = operands.back().operand();
      operands.push_back(trial.matrix(problem.transpose_b ? b : b.transposed(), precision));
      problem.b = operands.back().operand();
      problem.c =
          results.emplace_back(trial.matrix(beta == 0 ? Table(rows, columns, NAN) : c)).matrix();
      Table& sums = expected.emplace_back(plain_gemm(a, b));
      for (Index i = 0; i < rows * columns; ++i) {
        sums.values[i] = alpha * sums.values[i] + beta * c.values[i];
      }
    }
  }
  trial.device.gemm(gemms);
  for (std::size_t i = 0; i < gemms.size(); ++i) {
    const Gemm& problem = gemms[i];
    trial.compare(fmt::format("{} A{} B{} + {} C in {}, of depth {}", problem.alpha,
                              problem.transpose_a ? "'" : "", problem.transpose_b ? "'" : "",
                              problem.beta, name_of(precision), depth),
                  expected[i], results[i], {5e-7 * static_cast<double>(depth + 2)});
  }
}

void check_gemm(Trial& trial) {
  trial.device.gemm({});
  for (const Precision precision : trial.product_precisions()) {
    check_gemms(trial, precision, 37, 75, 131);
    check_gemms(trial, precision, 1, 3, 1);
    // Libraries choose other kernels for round sizes.
    check_gemms(trial, precision, 64, trial.quick ? 32 : 640, trial.quick ? 64 : 256);
  }
}

// Some releases of cuBLAS are wrong where the parts of a split sum do not divide it. Hessians have
// such depths, and small results invite a split. Sums of small integers are exact in any order.
void check_ragged_depths(Trial& trial) {
  constexpr Index kSide = 16;
  const Index deepest = trial.quick ? 600 : 16500;
  for (const Precision precision : trial.product_precisions()) {
    const DeviceTable x = trial.matrix(trial.integers(kSide, deepest, -4, 4), precision);
    std::vector<Index> depths;
    for (Index base = 128; base + 16 < deepest; base += base < 1024 ? 128 : base / 4 / 128 * 128) {
      for (const Index extra : {0, 1, 3, 8, 15}) depths.push_back(base + extra);
    }
    const DeviceTable c = trial.matrix({kSide * std::ssize(depths), kSide, kUnwritten});
    std::vector<Gemm> gemms;
    for (const Index depth : depths) {
      const Operand own = x.operand().column_range({0, depth});
      const Range rows = Range{0, kSide}.shifted(kSide * std::ssize(gemms));
      gemms.push_back({.a = own, .b = own, .c = c.matrix().row_range(rows), .transpose_b = true});
    }
    trial.device.gemm(gemms);
    const Table expected(c.rows, kSide, [&](Index row, Index j) {
      double sum = 0;
      for (Index k = 0; k < depths[row / kSide]; ++k) sum += x(row % kSide, k) * x(j, k);
      return sum;
    });
    trial.compare("sums in " + name_of(precision), expected, c);
  }
}

// An operand that spans over 2^31 values, as a strip of a 405B model's factor does.
void check_wide_span(Trial& trial) {
  constexpr Index kSide = 16;
  constexpr Index kDepth = 1152;
  constexpr Index kStride = Index{1} << 21;
  constexpr Index kBytes = kDepth * kStride * Index{sizeof(float)};
  if (!trial.device.memory() || trial.free_bytes() < 2 * kBytes)
    return trial.note("not tried, since it takes a GPU with 20 GB free");
  const DeviceTable x = trial.matrix(trial.integers(kDepth, kSide, -4, 4));
  const Buffer<float> memory(trial.device, kDepth * kStride);
  const Matrix strip{memory.data(), kDepth, kSide, kStride};
  trial.device.launch(Convert{x.matrix(), strip});
  const DeviceTable c = trial.matrix({kSide, kSide, kUnwritten});
  trial.device.gemm(
      std::array{Gemm{.a = strip, .b = x.operand(), .c = c.matrix(), .transpose_a = true}});
  trial.compare("sums", plain_gemm(x.transposed(), x.transposed()), c);
}

// Each operand has the matrices of all repeats, one above the other.
void check_repeats(Trial& trial, Gemm first, Index rows, Index columns, Index depth) {
  constexpr Index kCount = 5;
  const auto stack = [&](Index height, Index width, bool is_transposed) {
    return trial.matrix(is_transposed ? trial.random(kCount * width, height)
                                      : trial.random(kCount * height, width));
  };
  const DeviceTable a = stack(rows, depth, first.transpose_a);
  const DeviceTable b = stack(depth, columns, first.transpose_b);
  const DeviceTable c =
      first.beta == 0 ? trial.matrix({kCount * rows, columns, NAN}) : stack(rows, columns, false);
  const auto top = [](const DeviceTable& all) {
    return all.matrix().row_range({0, all.rows / kCount});
  };
  first.a = top(a);
  first.b = top(b);
  first.c = top(c);
  trial.device.repeat_gemm(first, {kCount, first.a.rows * first.a.stride,
                                   first.b.rows * first.b.stride, rows * first.c.stride});
  const Table expected(c.rows, columns, [&](Index row, Index j) {
    const Index repeat = row / rows;
    double sum = 0;
    for (Index k = 0; k < depth; ++k) {
      sum += (first.transpose_a ? a(repeat * depth + k, row % rows) : a(row, k)) *
             (first.transpose_b ? b(repeat * columns + j, k) : b(repeat * depth + k, j));
    }
    return first.alpha * sum + (first.beta == 0 ? 0 : first.beta * c(row, j));
  });
  trial.compare(fmt::format("{} A{} B{} + {} C", first.alpha, first.transpose_a ? "'" : "",
                            first.transpose_b ? "'" : "", first.beta),
                expected, c, {5e-7 * static_cast<double>(depth + 2)});
}

void check_repeated_gemms(Trial& trial) {
  for (const int transposes : {0, 1, 2, 3}) {
    Gemm first{.transpose_a = transposes % 2 == 1, .transpose_b = transposes >= 2};
    check_repeats(trial, first, 19, 70, 23);
    first.alpha = 0.5F;
    first.beta = -1.5F;
    check_repeats(trial, first, 8, 3, 1);
  }
}

// With one term to a sum, any loss of an operand's bits shows.
void check_full_precision(Trial& trial) {
  const Index size = trial.quick ? 128 : 1024;
  const Table d = trial.random(1, size, 1, 2);
  const DeviceTable x = trial.matrix(trial.random(size, size, 1, 2));
  const DeviceTable a =
      trial.matrix({size, size, [&](Index i, Index j) { return i == j ? d(0, i) : 0; }});
  const DeviceTable c = trial.matrix({size, size, kUnwritten});
  trial.device.gemm(std::array{Gemm{a.operand(), x.operand(), c.matrix()}});
  trial.compare("a diagonal matrix times another",
                {size, size, [&](Index i, Index j) { return d(0, i) * x(i, j); }}, c, {0, 1e-6});
}

// Factors `x` in place, and returns the status. The input holds NaN above the diagonal.
double factor(Trial& trial, Table& x, double status_before) {
  const auto fill_above = [&](const Table& table, double value) {
    return Table(x.rows, x.rows, [&](Index i, Index j) { return j > i ? value : table(i, j); });
  };
  const DeviceTable matrix = trial.matrix(fill_above(x, NAN));
  const DeviceTable failed = trial.array(row_of({status_before}), Element::kUint32);
  trial.device.cholesky(matrix.matrix(), failed.as<std::int32_t>());
  x = fill_above(trial.download("factor", matrix), 0);
  return trial.download("status", failed)(0, 0);
}

Table random_factor(Trial& trial, Index size) {
  const Table x = trial.random(size, size);
  return {size, size, [&](Index i, Index j) {
            if (j >= i) return i == j ? 2 + x(i, i) / 2 : 0;
            return x(i, j) / std::sqrt(size);
          }};
}

void check_cholesky(Trial& trial) {
  for (const Index size : {1, 37, trial.quick ? 203 : 777}) {
    const Table known = random_factor(trial, size);
    Table x = plain_gemm(known, known);
    const std::string what = " of size " + std::to_string(size);
    trial.compare("status" + what, row_of({0}), row_of({factor(trial, x, kUnwritten)}));
    trial.compare("factor" + what, known, x, {1e-5});
  }
}

// More than a GPU has streams, of which one cannot be factored.
void check_several_factors(Trial& trial) {
  constexpr Index kCount = 6;
  constexpr Index kFailing = 4;
  const DeviceTable failed = trial.array({1, kCount, kUnwritten}, Element::kUint32);
  std::vector<Table> known;
  std::vector<DeviceTable> matrices;
  std::vector<Factorization> problems;
  for (Index i = 0; i < kCount; ++i) {
    const Table& factor = known.emplace_back(random_factor(trial, 40 + 9 * i));
    matrices.push_back(trial.matrix(plain_gemm(factor, factor).map([&](double value) {
      return i == kFailing ? -value : value;
    })));
    problems.push_back({matrices.back().matrix(), failed.as<std::int32_t>() + i});
  }
  trial.device.cholesky_all(problems);
  trial.compare(
      "failures", {1, kCount, [](Index /*row*/, Index i) { return i == kFailing ? 1 : 0; }},
      trial.download("statuses", failed).map([](double status) { return status != 0 ? 1 : 0; }));
  for (Index i = 0; i < kFailing; ++i)
    trial.compare("factor " + std::to_string(i), known[i].mirrored(),
                  trial.download("factor", matrices[i]).mirrored(), {1e-5});
}

void check_indefinite(Trial& trial) {
  constexpr Index kSize = 203;
  const Table known = random_factor(trial, kSize);
  const Table sound = plain_gemm(known, known);
  for (const Index place : {Index{0}, kSize - 1}) {
    Table x = sound;
    x(place, place) -= known(place, place) * known(place, place) + 0.01;
    const bool refused = factor(trial, x, 0) != 0;
    trial.compare(fmt::format("whether pivot {} of -0.01 is reported", place), row_of({1}),
                  row_of({refused ? 1.0 : 0.0}));
  }
}

}  // namespace

Checks library_checks() {
  return {{"multiply/transposes and factors", check_gemm},
          {"multiply/float32 is not TF32", check_full_precision},
          {"multiply/ragged depths", check_ragged_depths},
          {"multiply/wide span, large", check_wide_span},
          {"multiply/repeated", check_repeated_gemms},
          {"cholesky/known factor", check_cholesky},
          {"cholesky/several at once", check_several_factors},
          {"cholesky/indefinite matrix", check_indefinite}};
}

}  // namespace shardpress::selftest
