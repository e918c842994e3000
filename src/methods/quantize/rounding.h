#pragma once

#include <vector>

#include "device/quantized_rows.h"
#include "methods/layer_shape.h"

namespace shardpress {

/// A rank's rows of a matrix.
struct OwnRows {
  OwnRows(Matrix whole) : OwnRows(whole, 0, whole.rows) {}  // Implicit, for a lone rank.
  OwnRows(Matrix own, Index first, Index all)
      : weights(own), rows{first, first + own.rows}, rows_in_all(all) {}

  Matrix weights;
  Range rows;
  Index rows_in_all;
};

/// Collective. Min-max scales for sibling matrices in a model of `type`; the codes are left empty.
/// A per-tensor or global scale covers all the siblings, because an engine that fuses them has only
/// one. It also covers `largest`, for siblings or rows that are not at hand.
[[nodiscard]] std::vector<QuantizedRows> choose_scales(Worker worker,
                                                       const std::vector<OwnRows>& siblings,
                                                       const WeightFormat& format, FloatType type,
                                                       float largest = 0);

/// Fills in the codes, choosing them in the precision `steps`, and replaces `weights` by the values
/// that a loader will decode.
void round_to_grid(Backend& device, Matrix weights, FloatType steps, QuantizedRows& quantized);

/// The work of `choose_scales` and `round_to_grid` on each weight, in `Unit::kRoundedWeights`.
[[nodiscard]] inline double rounding_work(const WeightFormat& format) {
  return format.grid.floating ? 1 : 0.5;
}
/// The cost of both, which hold the `QuantizedRows`.
[[nodiscard]] Cost rounding_cost(const LayerShape& layer, const WeightFormat& format);

}  // namespace shardpress
