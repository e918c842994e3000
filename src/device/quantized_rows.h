#pragma once

#include "device/buffer.h"
#include "quant/quantized_matrix.h"

namespace shardpress {

/// A `QuantizedMatrix` in a back end's memory.
struct QuantizedRows {
  WeightFormat format;
  FloatType type = FloatType::kF32;
  Index rows = 0;
  Index columns = 0;
  Buffer<std::uint8_t> codes;
  Buffer<Affine> affines;
  /// The tensor's global scale for `ScaleKind::kE4M3`. The affines are already divided by it.
  float global_scale = 1;
  Buffer<Affine> units;

  [[nodiscard]] Index group_size() const { return format.columns_per_scale(columns); }
  [[nodiscard]] Index groups() const { return format.groups(columns); }

  [[nodiscard]] QuantizedMatrix download() const {
    return {format, type, rows, columns, codes.download(), affines.download()};
  }
};

}  // namespace shardpress
