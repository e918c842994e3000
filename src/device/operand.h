#pragma once

#include <stdexcept>

#include "device/matrix.h"

namespace shardpress {

/// How the operands of GEMMs are stored. Accumulation is always in float32.
enum class Precision : std::uint8_t { kFloat32, kBfloat16 };

constexpr const char* precision_name(Precision precision) {
  return precision == Precision::kFloat32 ? "float32" : "bfloat16";
}

constexpr Index bytes_per_value(Precision precision) {
  return precision == Precision::kFloat32 ? 4 : 2;
}

/// A GEMM operand: a `Matrix` whose values are float32 or bfloat16.
struct Operand {
  std::byte* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  /// Values from one row to the next.
  Index stride = 0;
  Precision precision = Precision::kFloat32;

  Operand() = default;
  SHARDPRESS_HOST_DEVICE Operand(std::byte* start, Index height, Index width, Index step,
                                 Precision stored)
      : data(start), rows(height), columns(width), stride(step), precision(stored) {}
  /// Implicit: every matrix is an operand.
  SHARDPRESS_HOST_DEVICE Operand(Matrix matrix)
      : Operand(reinterpret_cast<std::byte*>(matrix.data), matrix.rows, matrix.columns,
                matrix.stride, Precision::kFloat32) {}

  [[nodiscard]] SHARDPRESS_HOST_DEVICE std::byte* at(Index row, Index column = 0) const {
    return data + (row * stride + column) * bytes_per_value(precision);
  }
  [[nodiscard]] Operand row_range(Range range) const {
    return {at(range.begin), range.size(), columns, stride, precision};
  }
  [[nodiscard]] Operand column_range(Range range) const {
    return {at(0, range.begin), rows, range.size(), stride, precision};
  }
  /// The bytes of whole rows, padding included. Not for a view that `column_range` has shifted.
  [[nodiscard]] std::span<std::byte> bytes() const { return {data, at(rows)}; }

  [[nodiscard]] Matrix floats() const {
    if (precision != Precision::kFloat32) throw std::logic_error("an operand is not float32");
    return {reinterpret_cast<float*>(data), rows, columns, stride};
  }
};

/// The size of an operand with `padded_stride`.
constexpr Index padded_bytes(Index rows, Index columns, Precision precision = Precision::kFloat32) {
  return rows * padded_stride(columns) * bytes_per_value(precision);
}

}  // namespace shardpress
