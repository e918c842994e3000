// The parts of sparse attention: pooled keys, and the indexer that chooses among keys.
#pragma once

#include "runtime/ops/op.h"

namespace shardpress {

/// Pools a batch's keys, and returns the entries as `Attention::pooled` has them. They are in
/// `spare`, or without pooling in `values`, which is changed in any case.
[[nodiscard]] Matrix pool_keys(const OpPass& pass, const PooledKeys& spec, const Batch& batch,
                               Matrix values, Matrix gates, const Buffer<float>& spare);

/// The rows of an indexer's selection for samples up to this long; 0 if they fit its budget.
[[nodiscard]] Index selection_rows(const IndexerSpec& spec, Index longest);

/// All heads of an indexer in one batch, after their norms and RoPE.
struct IndexerInputs {
  Matrix queries;
  /// As `pool_keys` returns them.
  Matrix keys;
  /// Has no data if the indexer has no weights.
  Matrix weights;
  std::span<const Range> samples;
};

/// Collective. Fills the words of a `KeySelection`, as a `padded_view`, on every rank. The ranks
/// share the queries, in runs that do not depend on their number.
void select_keys(Worker worker, const IndexerSpec& spec, const IndexerInputs& inputs, Matrix words);

[[nodiscard]] Cost selection_cost(const Load& load, const IndexerSpec& spec);

}  // namespace shardpress
