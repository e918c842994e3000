#include "quant/quantized_matrix.h"

#include <array>

namespace shardpress {

std::vector<float> QuantizedMatrix::decoded(Range some_rows) const {
  std::array<float, 256> values{};
  for (std::size_t byte = 0; byte < values.size(); ++byte) {
    values[byte] = format.grid.from_byte(static_cast<std::uint8_t>(byte));
  }
  std::vector<std::int32_t> group_at = group_of_column;
  for (Index column = std::ssize(group_at); column < columns; ++column) {
    group_at.push_back(static_cast<std::int32_t>(column / format.columns_per_scale(columns)));
  }
  std::vector<float> weights(some_rows.size() * columns);
  const std::uint8_t* const first = codes.data() + some_rows.begin * columns;
  for (Index row = 0; row < some_rows.size(); ++row) {
    const Affine* own = affines.data() + (some_rows.begin + row) * groups();
    for (Index column = 0, i = row * columns; column < columns; ++column, ++i) {
      weights[i] = decode(values[first[i]], own[group_at[column]], format.grid.decoding(type));
    }
  }
  for (std::size_t i = 0; i < weights.size() && !column_factors.empty(); ++i)
    weights[i] = round_to(type, weights[i] * column_factors[i % column_factors.size()]);
  return weights;
}

}  // namespace shardpress
