#pragma once

#include "methods/layer_shape.h"
#include "methods/solver/cholesky_factor.h"

namespace shardpress {

/// As in the paper, scores are compared within a block of this many columns.
constexpr Index kSelectedTogether = 128;

/// Collective. SparseGPT (Frantar and Alistarh, 2023): prunes column by column, and moves the
/// weights not yet visited to make up for it. It zeroes as many as `prune` would, an equal share in
/// each block of columns. For N:M, the factorization's runs must be the periods.
void prune_with_updates(Worker worker, const Pruning& pruning, const CholeskyFactor& hessian,
                        Matrix weights, Index tile, Index rows_in_all);

[[nodiscard]] Cost sparsegpt_cost(const LayerShape& layer);

}  // namespace shardpress
