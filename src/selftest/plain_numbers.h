#pragma once

// Number formats from their definitions, in doubles. Nothing here uses the kernels' arithmetic.

#include <array>
#include <string>

#include "device/operand.h"
#include "quant/grid.h"

namespace shardpress::selftest {

/// A binary floating-point format, within its range.
struct NumberFormat {
  int exponent_bits;
  int mantissa_bits;

  /// Rounds to the nearest value of the format, with ties to even.
  [[nodiscard]] double round(double value) const;
  /// The sign, exponent and mantissa of the rounded value.
  [[nodiscard]] double bits(double value) const;
};

constexpr NumberFormat kFloat32Format{8, 23};
constexpr NumberFormat kBfloat16Format{8, 7};
constexpr NumberFormat kFloat16Format{5, 10};
constexpr NumberFormat kE4M3Format{4, 3};
constexpr NumberFormat kE2M1Format{2, 1};

[[nodiscard]] NumberFormat format_of(FloatType type);

/// Around one operation on float32 values, this gives exactly what float32 arithmetic does.
[[nodiscard]] inline double single(double value) { return static_cast<float>(value); }
/// Rounds `value` to float32, and then to the type.
[[nodiscard]] double stored(FloatType type, double value);
[[nodiscard]] double stored(Precision precision, double value);

[[nodiscard]] double nearest_code(const Grid& grid, double value);
/// The byte that stores `code` on this grid.
[[nodiscard]] double byte_of(const Grid& grid, double code);
/// A symmetric scale for magnitudes up to `largest`.
[[nodiscard]] double scale_of(const Grid& grid, double largest, FloatType type, ScaleKind kind,
                              double global);
/// The code that compressed-tensors gives a weight, with each step rounded to `steps`.
[[nodiscard]] double code_of(const Grid& grid, double weight, double scale, double zero_point,
                             FloatType steps);

[[nodiscard]] std::string name_of(Precision precision);
[[nodiscard]] std::string name_of(FloatType type);
[[nodiscard]] std::string name_of(const Grid& grid);

constexpr std::array<Precision, 2> kPrecisions{Precision::kFloat32, Precision::kBfloat16};
constexpr std::array<FloatType, 3> kTypes{FloatType::kF32, FloatType::kBF16, FloatType::kF16};
constexpr std::array<Grid, 4> kGrids{integer_grid(4), integer_grid(8), fp8_grid(), fp4_grid()};
constexpr std::array<ScaleKind, 3> kScaleKinds{ScaleKind::kFloat, ScaleKind::kPowerOfTwo,
                                               ScaleKind::kE4M3};

}  // namespace shardpress::selftest
