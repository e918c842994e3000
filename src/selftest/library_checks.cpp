// Checks of GEMM, the Cholesky factorization and attention.

#include <fmt/core.h>

#include <cmath>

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

// The tables are [tokens, heads * head_size].
void attend_plainly(const Attention& shape, const Table& q, const Table& k, const Table& v,
                    Index head, Range seen, Table& output) {
  const Index size = shape.head_size;
  const Index values = shape.value_size;
  const Index shared = (head + shape.first_in_group) / shape.group_size;
  const Index query = seen.end - 1;
  double mass = 0;
  for (Index key = seen.begin; key < seen.end; ++key) {
    double score = 0;
    for (Index i = 0; i < size; ++i) score += q(query, head * size + i) * k(key, shared * size + i);
    const double weight = std::exp(score * shape.score_scale);
    mass += weight;
    for (Index i = 0; i < values; ++i)
      output(query, head * values + i) += weight * v(key, shared * values + i);
  }
  for (Index i = 0; i < values; ++i) output(query, head * values + i) /= mass;
}

// GQA groups have three heads, and the first head is the last of its group.
void check_attention(Trial& trial, Index heads, Index head_size, const std::vector<Index>& lengths,
                     Index window, std::optional<Index> value_size = std::nullopt) {
  std::vector<Range> samples;
  Index tokens = 0;
  for (const Index length : lengths) {
    samples.push_back({tokens, tokens + length});
    tokens += length;
  }
  Attention attention{.samples = samples,
                      .head_size = head_size,
                      .group_size = 3,
                      .first_in_group = 2,
                      .window = window,
                      .score_scale = static_cast<float>(6 / std::sqrt(head_size)),
                      .value_size = value_size.value_or(head_size)};
  const Index kv_heads = ceil_div(heads + 2, 3);
  for (const Precision precision : trial.product_precisions()) {
    const Table q = trial.random(tokens, heads * head_size).rounded(precision);
    const Table k = trial.random(tokens, kv_heads * head_size).rounded(precision);
    const Table v = trial.random(tokens, kv_heads * attention.value_size).rounded(precision);
    const DeviceTable queries = trial.matrix(q.transposed());
    const DeviceTable keys = trial.matrix(k.transposed());
    const DeviceTable values = trial.matrix(v.transposed());
    const DeviceTable output =
        trial.matrix({heads * attention.value_size, tokens, kUnwritten}, precision);
    attention.queries = queries.matrix();
    attention.keys = keys.matrix();
    attention.values = values.matrix();
    attention.output = output.operand();
    trial.device.attend(attention);

    Table expected(tokens, heads * attention.value_size);
    for (const Range sample : samples) {
      for (Index end = sample.begin + 1; end <= sample.end; ++end) {
        const Range seen = sample.overlap({window > 0 ? end - window : 0, end});
        for (Index head = 0; head < heads; ++head)
          attend_plainly(attention, q, k, v, head, seen, expected);
      }
    }
    // The softmax's weights are rounded to the precision too, and the values are at most 1.
    const Tolerance tolerance{precision == Precision::kFloat32 ? 2e-5 : 0x1p-8};
    trial.compare(
        fmt::format("heads of {} in {}, window {}", head_size, name_of(precision), window),
        expected.transposed(), output, tolerance.stored_in(precision));
  }
}

void check_many_samples(Trial& trial) {
  std::vector<Index> lengths(19);
  for (Index i = 0; i < std::ssize(lengths); ++i) lengths[i] = 9 + i * 5 % 11;
  check_attention(trial, 2, 16, lengths, 0);
}

void check_long_samples(Trial& trial) {
  check_attention(trial, 1, 8, {531}, 0);
  if (!trial.quick) check_attention(trial, 2, 128, {1100, 600}, 0);
}

}  // namespace

Checks library_checks() {
  return {{"multiply/transposes and factors", check_gemm},
          {"multiply/float32 is not TF32", check_full_precision},
          {"cholesky/known factor", check_cholesky},
          {"cholesky/indefinite matrix", check_indefinite},
          {"attend/groups and ragged samples",
           [](Trial& trial) { check_attention(trial, 5, 20, {33, 1, 70, 17}, 0); }},
          {"attend/window", [](Trial& trial) { check_attention(trial, 1, 12, {20, 557}, 37); }},
          {"attend/smaller values",
           [](Trial& trial) { check_attention(trial, 4, 24, {33, 40}, 0, 13); }},
          {"attend/many samples", check_many_samples},
          {"attend/long samples", check_long_samples}};
}

}  // namespace shardpress::selftest
