#include "methods/quantize/passing.h"

#include <utility>

namespace shardpress {

QuantizedRows pass_codes(Backend& device, const Method& method, const WeightFormat& format,
                         QuantizedMatrix source, Matrix weights) {
  const FloatType type = format.decoded_type(method.type);
  // The weights may also have been cast to the method's type.
  bool decodes_alike = std::exchange(source.type, type) == type && type == method.type;
  if (format.scales == ScaleKind::kFloat && method.rounds_passed_scales) {
    for (Affine& affine : source.affines) {
      const float rounded = round_to(method.type, affine.scale);
      decodes_alike &= std::exchange(affine.scale, rounded) == rounded;
    }
  }
  if (format.scales == ScaleKind::kE4M3 && source.format.grid.rules != format.grid.rules) {
    // The stored scales stay, and the reciprocal of the global one is not exact.
    const float to_local = source.format.grid.to_local(source.global_scale);
    source.global_scale = 1 / source.global_scale;
    for (Affine& affine : source.affines) {
      affine.scale = format.grid.under_global(e4m3_precision().round(affine.scale * to_local),
                                              source.global_scale);
    }
    decodes_alike = false;
  }
  // A few rows at a time, so that no second copy of the weights is held.
  constexpr Index kRowsAtOnce = 16;
  for_each_piece({0, decodes_alike ? 0 : source.rows}, kRowsAtOnce, [&](Range rows) {
    const std::vector<float> values = source.decoded(rows);
    for (Index row = 0; row < rows.size(); ++row) {
      device.upload(std::as_bytes(std::span(values).subspan(row * source.columns, source.columns)),
                    weights.at(rows.begin + row, 0));
    }
  });
  return {.format = format,
          .type = type,
          .rows = source.rows,
          .columns = source.columns,
          .codes = Buffer(device, source.codes),
          .affines = Buffer(device, source.affines),
          .global_scale = source.global_scale,
          .units = Buffer(device, source.units)};
}

}  // namespace shardpress
