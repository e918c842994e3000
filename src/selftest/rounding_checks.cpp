// The kernels that quantize weights. Spans and affines are tables of two columns.

#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

constexpr Index kRoundedRows = 37;
constexpr Index kRoundedGroups = 5;
constexpr Index kGroupSize = 67;
constexpr Index kRoundedColumns = kRoundedGroups * kGroupSize - 4;  // The last group is short.
constexpr Index kSpans = kRoundedRows * kRoundedGroups;

// The group of an element of a matrix.
Index group_at(Index i) {
  return i / kRoundedColumns * kRoundedGroups + i % kRoundedColumns / kGroupSize;
}

Table random_spans(Trial& trial, FloatType type) {
  const Table sizes = trial.random(kSpans, 2, 0.01, 3);
  return {kSpans, 2, [&](Index i, Index side) {
            return i == 3 ? 0 : stored(type, side == 0 ? -sizes(i, 0) : sizes(i, 1));
          }};
}

void check_measure_groups(Trial& trial) {
  Table x = trial.random(kRoundedRows, kRoundedColumns);
  for (Index column = 0; column < kRoundedColumns; ++column) {
    x(1, column) = std::abs(x(1, column));
    x(2, column) = -std::abs(x(2, column));
  }
  const DeviceTable weights = trial.matrix(x);
  const DeviceTable spans = trial.array({kSpans, 2, kUnwritten});
  trial.device.launch(MeasureGroups{weights.matrix(), kGroupSize, spans.as<Span>()});
  Table expected(kSpans, 2);
  for (Index i = 0; i < kRoundedRows * kRoundedColumns; ++i) {
    expected(group_at(i), 0) = std::min(expected(group_at(i), 0), x.values[i]);
    expected(group_at(i), 1) = std::max(expected(group_at(i), 1), x.values[i]);
  }
  trial.compare("spans", expected, spans);
}

void check_find_largest(Trial& trial) {
  const DeviceTable largest = trial.array({1, 1, 0.0}, Element::kInt64);
  double expected = 0;
  // The last value is smaller than those before it, and must change nothing.
  for (const auto& [position, value] :
       {std::pair{kSpans * 2 - 1, 4.5}, {Index{90}, -6.25}, {Index{1}, 5.0}}) {
    Table x = random_spans(trial, FloatType::kF32);
    x.values[position] = value;
    const DeviceTable spans = trial.array(x);
    trial.device.launch(FindLargest{spans.as<Span>(), kSpans, largest.as<Index>()});
    expected = std::max(expected, std::abs(value));
    trial.compare("bits of the largest", row_of({kFloat32Format.bits(expected)}), largest);
  }
}

// These rows are the end of one block, a whole one and the start of a third, of four.
constexpr Range kOwnRows{9, 9 + kRoundedRows};
constexpr Index kBlockRows = 20;
constexpr Index kBlocks = 4;

Index block_at(Index span) {
  return (kOwnRows.begin + span / kRoundedGroups) / kBlockRows * kRoundedGroups +
         span % kRoundedGroups;
}

void check_find_block_largest(Trial& trial) {
  const DeviceTable x = trial.array(random_spans(trial, FloatType::kF32));
  const DeviceTable largest =
      trial.array({kBlocks * kRoundedGroups, 1, kUnwritten}, Element::kInt64);
  trial.device.launch(FindBlockLargest{x.as<Span>(), kOwnRows, kRoundedGroups, kBlockRows, kBlocks,
                                       largest.as<Index>()});
  Table expected(kBlocks * kRoundedGroups, 1);
  for (Index i = 0; i < kSpans; ++i) {
    double& bits = expected(block_at(i), 0);
    bits = std::max(bits, kFloat32Format.bits(std::max(std::abs(x(i, 0)), x(i, 1))));
  }
  trial.compare("bits of the largest", expected, largest);
}

void check_widen_spans(Trial& trial) {
  const Table sizes = trial.random(kBlocks * kRoundedGroups, 1, 0.1, 5);
  const DeviceTable largest = trial.array(
      sizes.map([](double size) { return kFloat32Format.bits(size); }), Element::kInt64);
  const DeviceTable spans = trial.array({kSpans, 2, kUnwritten});
  trial.device.launch(
      WidenSpans{largest.as<Index>(), kOwnRows, kRoundedGroups, kBlockRows, spans.as<Span>()});
  const auto expected = [&](Index i, Index side) {
    return (side == 0 ? -1 : 1) * sizes(block_at(i), 0);
  };
  trial.compare("spans", {kSpans, 2, expected}, spans);
}

constexpr float kGlobalScale = 1000;

Table plain_affines(const Table& spans, const Grid& grid, bool symmetric, FloatType type,
                    ScaleKind kind) {
  Table affines(spans.rows, 2);
  for (Index i = 0; i < spans.rows; ++i) {
    const double low = spans(i, 0);
    const double high = spans(i, 1);
    const double half_width = symmetric ? std::max(high, -low) : stored(type, high - low) / 2;
    affines(i, 0) = scale_of(grid, half_width, type, kind, kGlobalScale);
    if (symmetric || half_width == 0) continue;
    affines(i, 1) = nearest_code(grid, stored(type, grid.min - stored(type, low / affines(i, 0))));
  }
  return affines;
}

void check_fit_affines(Trial& trial) {
  for (const FloatType type : kTypes) {
    const DeviceTable x = trial.array(random_spans(trial, type));
    for (const Grid& grid : kGrids) {
      const auto fit = [&](const char* name, bool symmetric, ScaleKind kind) {
        const DeviceTable affines = trial.array({kSpans, 2, kUnwritten});
        trial.device.launch(FitAffines{x.as<Span>(), kSpans, grid, symmetric, type, kind,
                                       kGlobalScale, affines.as<Affine>()});
        trial.compare(name + name_of(grid) + " in " + name_of(type),
                      plain_affines(x, grid, symmetric, type, kind), affines);
      };
      fit("symmetric ", true, ScaleKind::kFloat);
      if (!grid.floating) fit("asymmetric ", false, ScaleKind::kFloat);
      if (grid.floating) fit("powers of two for ", true, ScaleKind::kPowerOfTwo);
      if (grid.floating) fit("E4M3 scales for ", true, ScaleKind::kE4M3);
    }
  }
}

void check_rounding(Trial& trial, const Grid& grid, FloatType type, FloatType steps) {
  constexpr Index kFewRows = 7;
  const auto in_type = [&](double value) { return stored(type, value); };
  Table x = trial.random(kFewRows, kRoundedColumns).map(in_type);
  const Table scales = trial.random(kFewRows * kRoundedGroups, 1, 0.7 / grid.max, 1.2 / grid.max);
  const Table offsets = trial.integers(scales.rows, 1, -3, 3);
  Table pairs(scales.rows, 2, [&](Index i, Index side) {
    return side == 0 ? in_type(scales(i, 0)) : grid.floating ? 0 : offsets(i, 0);
  });
  pairs(0, 0) = 0.125;  // The first group is all ties.
  for (Index i = 0; i < kGroupSize; ++i) x(0, i) = static_cast<double>(2 * i - kGroupSize) / 16;

  const DeviceTable weights = trial.matrix(x);
  const DeviceTable affines = trial.array(pairs);
  const DeviceTable codes = trial.array({kFewRows, kRoundedColumns, kUnwritten}, Element::kByte);
  trial.device.launch(RoundToGrid{weights.matrix(), kGroupSize, affines.as<Affine>(), grid, type,
                                  steps, codes.as<std::uint8_t>()});
  Table bytes = x;
  Table decoded = x;
  for (Index i = 0; i < kFewRows * kRoundedColumns; ++i) {
    const double scale = pairs(group_at(i), 0);
    const double zero_point = pairs(group_at(i), 1);
    const double code = code_of(grid, x.values[i], scale, zero_point, steps);
    bytes.values[i] = byte_of(grid, code);
    decoded.values[i] = in_type((code - zero_point) * scale);
  }
  const std::string what =
      name_of(grid) + " for " + name_of(type) + " in steps of " + name_of(steps);
  trial.compare("codes of " + what, bytes, codes);
  trial.compare("weights of " + what, decoded, weights);
}

void check_round_to_grid(Trial& trial) {
  for (const Grid& grid : kGrids) {
    for (const FloatType type : kTypes) check_rounding(trial, grid, type, type);
    check_rounding(trial, grid, FloatType::kBF16, FloatType::kF32);
  }
}

}  // namespace

Checks rounding_checks() {
  return {{"kernel/MeasureGroups", check_measure_groups},
          {"kernel/FindLargest", check_find_largest},
          {"kernel/FindBlockLargest", check_find_block_largest},
          {"kernel/WidenSpans", check_widen_spans},
          {"kernel/FitAffines", check_fit_affines},
          {"kernel/RoundToGrid", check_round_to_grid}};
}

}  // namespace shardpress::selftest
