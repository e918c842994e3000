#pragma once

#include <cstdint>
#include "device/backend.h"

namespace shardpress {

/// A symmetric matrix whose rows and columns are taken in another order, with another diagonal.
struct PermutedMatrix {
  Matrix whole;
  const std::int32_t* order;
  const float* diagonal;
};

/// Collective. Gives every rank the Cholesky factor in the lower triangle of `factor`, unless the
/// matrix is singular or nearly so on any of them.
///
/// Strips of `panel_rows` rows go to the ranks in turn. With 0, or with few strips, each rank
/// factors the whole for itself.
[[nodiscard]] bool factor_together(Worker worker, const PermutedMatrix& matrix, Index panel_rows,
                                   Matrix factor);

/// The most that `factor_together` takes of the back end's memory.
[[nodiscard]] Index cholesky_factor_bytes(const Processor& processor, Index size, Index panel_rows,
                                          int ranks);

/// Whether the ranks share the work on a matrix of this size.
[[nodiscard]] constexpr bool is_factored_in_strips(Index size, Index panel_rows) {
  return panel_rows > 0 && size > 4 * panel_rows;
}

}  // namespace shardpress
