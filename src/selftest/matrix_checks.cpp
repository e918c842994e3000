#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

constexpr Index kRows = 37;
constexpr Index kColumns = 135;

void check_combine(Trial& trial) {
  const DeviceTable y = trial.matrix(trial.random(kRows, kColumns));
  const DeviceTable shifts = trial.array(trial.random(1, kRows));
  for (const Precision precision : kPrecisions) {
    const DeviceTable x = trial.matrix(trial.random(kRows, kColumns).rounded(precision), precision);
    const DeviceTable output = trial.matrix({kRows, kColumns, kUnwritten}, precision);
    trial.device.launch(Combine{x.operand(), {}, 0, output.operand()});
    trial.compare("one term in " + name_of(precision), x, output);
    trial.device.launch(
        Combine{x.operand(), y.matrix(), -0.5F, output.operand(), shifts.as<float>()});
    const Table expected(kRows, kColumns, [&](Index row, Index column) {
      return stored(precision, single(x(row, column) - y(row, column) / 2) - shifts(0, row));
    });
    trial.compare("three terms in " + name_of(precision), expected, output);
  }
}

void check_rescale(Trial& trial) {
  const Table x = trial.random(kRows, kColumns);
  const DeviceTable across = trial.array(trial.random(1, kColumns, 0.1, 9));
  const DeviceTable down = trial.array(trial.random(1, kRows, 0.1, 9));
  for (const FloatType type : kTypes) {
    const DeviceTable values = trial.matrix(x);
    trial.device.launch(
        Rescale{values.matrix(), values.matrix(), across.as<float>(), down.as<float>(), type});
    const Table expected(kRows, kColumns, [&](Index row, Index column) {
      return stored(type, single(x(row, column) * across(0, column)) / down(0, row));
    });
    trial.compare("values in " + name_of(type), expected, values);
  }
}

void check_add_row_products(Trial& trial) {
  const DeviceTable x = trial.matrix(trial.random(kRows, kColumns));
  const DeviceTable y = trial.matrix(trial.random(kRows, kColumns));
  const DeviceTable importance = trial.array(trial.random(1, kColumns, 0, 3));
  const Buffer sums(trial.device, std::vector<double>(kRows, 1));
  trial.device.launch(AddRowProducts{x.matrix(), y.matrix(), nullptr, sums.data()});
  trial.device.launch(AddRowProducts{x.matrix(), x.matrix(), importance.as<float>(), sums.data()});
  const Table expected(1, kRows, [&](Index /*row*/, Index row) {
    double sum = 1;
    for (Index i = 0; i < kColumns; ++i)
      sum += x(row, i) * (y(row, i) + x(row, i) * importance(0, i));
    return sum;
  });
  trial.compare("sums", expected, row_of(sums.download()), {1e-12});
}

void check_measure_columns(Trial& trial) {
  constexpr Index kTile = 16;
  const DeviceTable x = trial.matrix(trial.random(kRows, kColumns));
  const Buffer<FeatureStatistic> statistics(trial.device, ceil_div(kRows, kTile) * kColumns);
  trial.device.launch(MeasureColumns{x.matrix(), kTile, statistics.data()});
  Table expected(statistics.size(), 2);
  for (Index row = 0; row < kRows; ++row) {
    for (Index column = 0; column < kColumns; ++column) {
      const Index entry = row / kTile * kColumns + column;
      expected(entry, 0) += x(row, column) * x(row, column);
      expected(entry, 1) = std::max(expected(entry, 1), std::abs(x(row, column)));
    }
  }
  trial.compare(
      "squares and largest", expected,
      table_of(statistics.download(), &FeatureStatistic::squares, &FeatureStatistic::largest),
      {0, 1e-6});
}

void check_symmetrize(Trial& trial) {
  const Table x = trial.random(kColumns, kColumns);
  const DeviceTable matrix = trial.matrix(x);
  trial.device.launch(Symmetrize{matrix.matrix()});
  trial.compare("matrix", x.mirrored(), matrix);
}

}  // namespace

Checks matrix_checks() {
  return {{"kernel/Combine", check_combine},
          {"kernel/Rescale", check_rescale},
          {"kernel/AddRowProducts", check_add_row_products},
          {"kernel/MeasureColumns", check_measure_columns},
          {"kernel/Symmetrize", check_symmetrize}};
}

}  // namespace shardpress::selftest
