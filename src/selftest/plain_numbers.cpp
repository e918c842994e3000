#include "selftest/plain_numbers.h"

#include <cmath>

#include "base/dtype.h"

namespace shardpress::selftest {
namespace {

int least_exponent(NumberFormat format) { return 2 - (1 << (format.exponent_bits - 1)); }

int exponent_of(NumberFormat format, double value) {
  return value == 0 ? least_exponent(format) : std::max(std::ilogb(value), least_exponent(format));
}

}  // namespace

double NumberFormat::round(double value) const {
  if (!std::isfinite(value)) return value;
  const double step = std::ldexp(1, exponent_of(*this, value) - mantissa_bits);
  return std::nearbyint(value / step) * step;
}

double NumberFormat::bits(double value) const {
  const double size = std::abs(round(value));
  const int exponent = exponent_of(*this, size);
  // A normal value's leading 1 carries into the exponent's field.
  return (std::signbit(value) ? std::ldexp(1, exponent_bits + mantissa_bits) : 0) +
         std::ldexp(exponent - least_exponent(*this), mantissa_bits) +
         std::ldexp(size, mantissa_bits - exponent);
}

NumberFormat format_of(FloatType type) {
  if (type == FloatType::kF32) return kFloat32Format;
  return type == FloatType::kBF16 ? kBfloat16Format : kFloat16Format;
}

double stored(FloatType type, double value) {
  return type == FloatType::kF32 ? single(value) : format_of(type).round(single(value));
}

double stored(Precision precision, double value) {
  return stored(precision == Precision::kFloat32 ? FloatType::kF32 : FloatType::kBF16, value);
}

double nearest_code(const Grid& grid, double value) {
  const double limited = std::clamp<double>(value, grid.min, grid.max);
  if (!grid.floating) return std::nearbyint(limited);
  return (grid.bits == 4 ? kE2M1Format : kE4M3Format).round(limited);
}

double byte_of(const Grid& grid, double code) {
  if (!grid.floating) return std::fmod(code + 256, 256);
  return (grid.bits == 4 ? kE2M1Format : kE4M3Format).bits(code);
}

double scale_of(const Grid& grid, double largest, FloatType type, ScaleKind kind, double global) {
  if (kind == ScaleKind::kPowerOfTwo) {
    if (largest == 0) return 0x1p-127;
    const int exponent =
        std::ilogb(largest) + (std::ldexp(largest, -std::ilogb(largest)) >= 1.75 ? 1 : 0);
    return std::ldexp(1, std::max(exponent - std::ilogb(grid.max), -127));
  }
  const double scale = stored(type, 2 * largest / (grid.max - grid.min));
  if (kind == ScaleKind::kFloat)
    return scale == 0 ? std::ldexp(1, -format_of(type).mantissa_bits) : scale;
  const double local = kE4M3Format.round(std::min(single(global * scale), 448.0));
  return single((local == 0 ? 0.125 : local) / global);
}

double code_of(const Grid& grid, double weight, double scale, double zero_point, FloatType steps) {
  return nearest_code(grid, stored(steps, stored(steps, weight / scale) + zero_point));
}

std::string name_of(Precision precision) { return precision_name(precision); }

std::string name_of(FloatType type) { return std::string(torch_name(type)); }

std::string name_of(const Grid& grid) {
  return (grid.floating ? "fp" : "int") + std::to_string(grid.bits);
}

}  // namespace shardpress::selftest
