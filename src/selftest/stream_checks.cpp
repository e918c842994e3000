// Checks of the kernels of models with several residual streams.

#include <fmt/format.h>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"
#include "selftest/definitions.h"

namespace shardpress::selftest {
namespace {

constexpr Index kStreamFeatures = 21;
constexpr Index kStreamTokens = 75;
constexpr float kSinkhornEpsilon = 1e-3F;

// The matrix is [old streams, new streams].
Table plain_sinkhorn(const Table& logits, Index steps) {
  const auto by_row_sums = [](const Table& x, double epsilon) {
    return Table(x.rows, x.columns, [&](Index row, Index column) {
      double sum = epsilon;
      for (Index i = 0; i < x.columns; ++i) sum += x(row, i);
      return x(row, column) / sum;
    });
  };
  Table x = by_row_sums(logits.map([](double logit) { return std::exp(logit); }), 0)
                .map([](double share) { return share + kSinkhornEpsilon; });
  for (Index step = 0; step < steps; ++step) {
    if (step > 0) x = by_row_sums(x, kSinkhornEpsilon);
    x = by_row_sums(x.transposed(), kSinkhornEpsilon).transposed();
  }
  return x;
}

void check_stream_weights(Trial& trial, Index streams, Index steps) {
  const Index rows = steps == 0 ? streams : (2 + streams) * streams;
  Table x = trial.random(rows, kStreamTokens, -3, 3);
  x(rows - 1, 0) = 200;  // Beyond the range of exp in float32.
  const DeviceTable weights = trial.matrix(x);
  const DeviceTable bias = trial.array(trial.random(1, rows));
  const DeviceTable scales = trial.array(row_of({0.5, 0.75, 1.25}));
  trial.device.launch(WeighStreams{weights.matrix(), streams, bias.as<float>(), scales.as<float>(),
                                   kSinkhornEpsilon, steps});
  Table expected(rows, kStreamTokens);
  for (Index token = 0; token < kStreamTokens; ++token) {
    const auto logit = [&](Index row, Index kind) {
      return x(row, token) * scales(0, kind) + bias(0, row);
    };
    for (Index i = 0; i < streams; ++i)
      expected(i, token) = plain_sigmoid(logit(i, 0)) + kSinkhornEpsilon;
    if (steps == 0) continue;
    for (Index i = streams; i < 2 * streams; ++i)
      expected(i, token) = 2 * plain_sigmoid(logit(i, 1));
    const Table mixing =
        plain_sinkhorn({streams, streams,
                        [&](Index from, Index to) { return logit((2 + from) * streams + to, 2); }},
                       steps);
    for (Index i = 0; i < streams * streams; ++i)
      expected(2 * streams + i, token) = mixing.values[i];
  }
  trial.compare(fmt::format("{} streams after {} steps", streams, steps), expected, weights,
                {1e-7, 1e-5});
}

void check_weigh_streams(Trial& trial) {
  check_stream_weights(trial, 4, 20);
  check_stream_weights(trial, 3, 1);
  check_stream_weights(trial, 4, 0);
}

/// A table's rows, cut into equal runs.
StreamViews runs_of_table(const DeviceTable& table, Index count) {
  StreamViews views{.count = count};
  for (Index i = 0; i < count; ++i)
    views.of[i] = table.matrix().row_range(Range{i, i + 1}.scaled(table.rows / count));
  return views;
}

void check_collapse_streams(Trial& trial) {
  constexpr Index kCount = 3;
  const DeviceTable streams = trial.matrix(trial.random(kCount * kStreamFeatures, kStreamTokens));
  for (const Index each : {Index{1}, kStreamFeatures}) {
    const DeviceTable weights = trial.matrix(trial.random(kCount * each, kStreamTokens));
    const DeviceTable output = trial.matrix({kStreamFeatures, kStreamTokens, kUnwritten});
    trial.device.launch(CollapseStreams{0.75F, runs_of_table(streams, kCount),
                                        runs_of_table(weights, kCount), output.matrix()});
    const Table expected(kStreamFeatures, kStreamTokens, [&](Index row, Index token) {
      double sum = 0;
      for (Index i = 0; i < kCount; ++i) {
        sum += streams(i * kStreamFeatures + row, token) *
               weights(each == 1 ? i : i * each + row, token);
      }
      return 0.75 * sum;
    });
    trial.compare(each == 1 ? "weights by stream" : "weights by feature", expected, output, {1e-6});
  }
}

void check_stream_update(Trial& trial, Index count, bool mixes) {
  const DeviceTable streams = trial.matrix(trial.random(count * kStreamFeatures, kStreamTokens));
  const DeviceTable weights =
      trial.matrix(trial.random(mixes ? (1 + count) * count : count, kStreamTokens));
  const DeviceTable addend = trial.matrix(trial.random(kStreamFeatures, kStreamTokens));
  trial.device.launch(
      UpdateStreams{runs_of_table(streams, count), weights.matrix(), addend.matrix()});
  const Table expected(streams.rows, kStreamTokens, [&](Index row, Index token) {
    const Index to = row / kStreamFeatures;
    const Index feature = row % kStreamFeatures;
    double sum = mixes ? 0 : streams(row, token);
    for (Index from = 0; mixes && from < count; ++from) {
      sum += weights(count + from * count + to, token) *
             streams(from * kStreamFeatures + feature, token);
    }
    return sum + weights(to, token) * addend(feature, token);
  });
  trial.compare(fmt::format("{} streams{}", count, mixes ? ", mixed" : ""), expected, streams,
                {3e-6});
}

void check_update_streams(Trial& trial) {
  check_stream_update(trial, 4, false);
  check_stream_update(trial, 3, true);
  check_stream_update(trial, kMostStreams, true);
}

// Whole keys and queries keep their product exact, since the gate jumps where that is 0.
void check_gate_by_agreement(Trial& trial) {
  const DeviceTable keys = trial.matrix(trial.integers(3 * kStreamFeatures, kStreamTokens, -2, 2));
  const DeviceTable queries = trial.matrix(trial.integers(keys.rows, kStreamTokens, -2, 2));
  const DeviceTable values = trial.matrix(trial.random(kStreamFeatures, kStreamTokens));
  trial.device.launch(GateByAgreement{keys.matrix(), queries.matrix(), values.matrix()});
  const Table expected(keys.rows, kStreamTokens, [&](Index row, Index token) {
    const Index first = row - row % kStreamFeatures;
    double sum = 0;
    for (Index i = first; i < first + kStreamFeatures; ++i)
      sum += keys(i, token) * queries(i, token);
    const double root = std::sqrt(std::max(std::abs(sum) / std::sqrt(kStreamFeatures), 1e-6));
    return plain_sigmoid(sum < 0 ? -root : root) * values(row - first, token);
  });
  trial.compare("gated values", expected, keys, {1e-6});
}

}  // namespace

Checks stream_checks() {
  return {{"kernel/WeighStreams", check_weigh_streams},
          {"kernel/CollapseStreams", check_collapse_streams},
          {"kernel/UpdateStreams", check_update_streams},
          {"kernel/GateByAgreement", check_gate_by_agreement}};
}

}  // namespace shardpress::selftest
