#pragma once

#include <cstdint>
#include <vector>

#include "quant/scheme.h"

namespace shardpress {

/// Consecutive rows of a quantized weight matrix, in host memory and in no file format's layout.
struct QuantizedMatrix {
  WeightFormat format;
  /// The type to which dequantized weights are rounded.
  FloatType type = FloatType::kF32;
  Index rows = 0;
  Index columns = 0;
  /// [rows, columns], as `Grid::to_byte` gives them.
  std::vector<std::uint8_t> codes;
  /// [rows, groups()]. A scale that rows share is repeated in each.
  std::vector<Affine> affines;
  /// The group of each column; empty if groups are runs of columns.
  std::vector<std::int32_t> group_of_column;
  /// The tensor's global scale for `ScaleKind::kE4M3`. The affines already include it.
  float global_scale = 1;
  /// For a codec whose blocks have several groups, what each block's affines are multiples of.
  std::vector<Affine> units;
  /// What an engine multiplies each input by, where smoothing was not folded into the layer before.
  std::vector<float> column_factors;

  [[nodiscard]] Index groups() const { return format.groups(columns); }

  /// The dequantized weights, [rows, columns].
  [[nodiscard]] std::vector<float> decoded() const { return decoded({0, rows}); }
  [[nodiscard]] std::vector<float> decoded(Range some_rows) const;
};

}  // namespace shardpress
