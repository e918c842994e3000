#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

constexpr Index kObservedRows = 37;
constexpr Index kObservedColumns = 131;

void check_fill(Trial& trial) {
  // Narrow rows share a block of threads.
  for (const Index columns : {Index{1}, Index{5}, kObservedColumns, Index{1801}}) {
    const DeviceTable values = trial.matrix({kObservedRows, columns, kUnwritten});
    trial.device.launch(Fill{values.matrix().row_range({0, 0}), 1});
    trial.device.launch(Fill{values.matrix().row_range({1, kObservedRows}), -2.5F});
    const auto filled = [](Index row, Index /*column*/) { return row == 0 ? kUnwritten : -2.5; };
    trial.compare("values", {kObservedRows, columns, filled}, values);
  }
}

void check_sum_columns(Trial& trial) {
  const DeviceTable x = trial.array(
      trial.integers(kObservedColumns, kObservedRows, 0, Index{1} << 30), Element::kUint32);
  const DeviceTable sums = trial.array({1, x.columns, kUnwritten}, Element::kInt64);
  trial.device.launch(SumColumns{x.as<std::int32_t>(), x.rows, x.columns, sums.as<Index>()});
  Table expected(1, x.columns);
  for (Index row = 0; row < x.rows; ++row) {
    for (Index column = 0; column < x.columns; ++column) expected(0, column) += x(row, column);
  }
  trial.compare("sums", expected, sums);
}

void check_count_weights(Trial& trial, Index rows, Index columns) {
  constexpr std::array<double, 7> kKinds{0.0, -0.0, NAN, -HUGE_VAL, 0x1p-140, -3, 0x1p127};
  const Table kinds = trial.integers(rows, columns, 0, kKinds.size() - 1);
  const Table x = kinds.map([&](double kind) { return kKinds[static_cast<std::size_t>(kind)]; });
  const DeviceTable weights = trial.matrix(x);
  const DeviceTable counts = trial.array({rows, 2, kUnwritten}, Element::kUint32);
  trial.device.launch(CountWeights{weights.matrix(), counts.as<std::int32_t>()});
  Table expected(rows, 2);
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      if (x(row, column) == 0) ++expected(row, 0);
      if (!std::isfinite(x(row, column))) ++expected(row, 1);
    }
  }
  trial.compare("zeros and values that are not finite", expected, counts);
}

void check_observe_features(Trial& trial) {
  for (const Precision precision : kPrecisions) {
    const Buffer statistics(trial.device, std::vector<FeatureStatistic>(kObservedRows));
    Table squares(kObservedRows, 1);
    Table largest(kObservedRows, 1);
    for (const Index tokens : {kObservedColumns, Index{7}, Index{1050}}) {
      const DeviceTable x =
          trial.matrix(trial.random(kObservedRows, tokens, -3, 3).rounded(precision), precision);
      trial.device.launch(ObserveFeatures{x.operand(), statistics.data()});
      for (Index row = 0; row < kObservedRows; ++row) {
        for (Index token = 0; token < tokens; ++token) {
          squares(row, 0) += x(row, token) * x(row, token);
          largest(row, 0) = std::max(largest(row, 0), std::abs(x(row, token)));
        }
      }
    }
    const std::vector<FeatureStatistic> found = statistics.download();
    trial.compare("sums of squares of " + name_of(precision), squares,
                  table_of(found, &FeatureStatistic::squares), {0, 1e-6});
    trial.compare("largest magnitudes of " + name_of(precision), largest,
                  table_of(found, &FeatureStatistic::largest));
  }
}

void check_summarize_logits(Trial& trial) {
  constexpr Index kTile = 16;
  constexpr Index kTiles = ceil_div(kObservedRows, kTile);
  constexpr Index kFirstId = 1000;
  // Coarse, so that the largest logit is often tied.
  const Table x =
      trial.integers(kObservedRows, kObservedColumns, -12, 12).map([](double v) { return v / 2; });
  const DeviceTable y = trial.array(trial.random(kObservedRows, kObservedColumns, -6, 6));
  const DeviceTable ids =
      trial.array(trial.integers(1, kObservedColumns, kFirstId - 5, kFirstId + kObservedRows + 5),
                  Element::kUint32);
  const DeviceTable logits = trial.matrix(x);
  const Buffer summaries(trial.device, std::vector<LogitSummary>(kTiles * kObservedColumns));
  trial.device.launch(SummarizeLogits{logits.matrix(), y.matrix(), kTile, kFirstId,
                                      ids.as<std::int32_t>(), summaries.data()});
  const std::vector<LogitSummary> found = summaries.download();

  // A row for each summary.
  Table choices(std::ssize(found), 3);
  Table sums(std::ssize(found), 2);
  for (Index i = 0; i < std::ssize(found); ++i) {
    const Index token = i % kObservedColumns;
    const Range rows =
        Range{0, kTile}.shifted(i / kObservedColumns * kTile).overlap({0, kObservedRows});
    Index best = rows.begin;
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (x(row, token) > x(best, token)) best = row;
      if (kFirstId + row == ids.index(token)) choices(i, 2) = x(row, token);
    }
    choices(i, 0) = x(best, token);
    choices(i, 1) = static_cast<double>(kFirstId + best);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const double term = std::exp(x(row, token) - x(best, token));
      sums(i, 0) += term;
      sums(i, 1) += term * (x(row, token) - y(row, token));
    }
  }
  trial.compare(
      "largest, best and target", choices,
      table_of(found, &LogitSummary::largest, &LogitSummary::best, &LogitSummary::target));
  trial.compare("mass and weighted gap", sums,
                table_of(found, &LogitSummary::mass, &LogitSummary::weighted_gap), {1e-5, 2e-6});
}

}  // namespace

Checks statistics_checks() {
  return {{"kernel/Fill", check_fill},
          {"kernel/SumColumns", check_sum_columns},
          {"kernel/CountWeights",
           [](Trial& trial) { check_count_weights(trial, kObservedRows, kObservedColumns); }},
          {"kernel/ObserveFeatures", check_observe_features},
          {"kernel/SummarizeLogits", check_summarize_logits},
          {"kernel/CountWeights, large",
           [](Trial& trial) { check_count_weights(trial, kRowsBeyondGrid, 5); }}};
}

}  // namespace shardpress::selftest
