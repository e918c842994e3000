#pragma once

// How a job without data is cut into pieces, which follow from the shapes alone.

#include "stream/streamed_compression.h"

namespace shardpress {

constexpr Index kPieceWeights = Index{1} << 20;

/// A layer that the job changes, and the index of its fused set.
struct StreamedLayer {
  const LinearSpec* spec;
  std::size_t set;
};

/// Rows of a layer, or elements of a tensor that is carried over.
struct StreamedPiece {
  const PlannedShard* shard;
  const PlannedTensor* tensor;
  /// The index among the job's layers; negative for a carried tensor.
  Index layer = -1;
  Range range;
  Index weights = 0;
  /// Set if `tensor` is put together from experts.
  const FusedTensor* fused = nullptr;
  /// Set for an expert's matrix in `fused` that the job leaves as it is. The range is whole rows.
  const LogicalTensor* part = nullptr;
};

[[nodiscard]] std::vector<StreamedLayer> list_layers(const StreamedJob& job);
/// The fused tensors that a plan can have the ranks put together from experts, by name.
[[nodiscard]] std::map<std::string, const FusedTensor*> list_fused(const StreamedJob& job);
[[nodiscard]] Index rows_per_piece(const Method& method, const LinearSpec& linear);

/// This rank's shards, when the largest go first, each to the rank that has least so far.
[[nodiscard]] std::vector<const PlannedShard*> own_shards(
    const Cluster& cluster, const std::vector<const PlannedShard*>& shards);
/// The pieces of these shards, in the order in which they are written.
[[nodiscard]] std::vector<StreamedPiece> list_pieces(
    const StreamedJob& job, const std::vector<StreamedLayer>& layers,
    const std::vector<const PlannedShard*>& shards);

}  // namespace shardpress
