// The activations that the parts of a block pass on.
#pragma once

#include <cstddef>
#include <optional>

#include "base/range.h"

namespace shardpress {

/// Numbers a store of activations. One with a positive number lasts only from site to site, so all
/// tracks of samples share it. The others stay with their track, past the experts and the block.
using ValueId = int;
/// The residual stream, or an expert's own tokens. With several streams, what a sublayer reads.
constexpr ValueId kResidual = 0;
/// What attention and activation functions write.
constexpr ValueId kInner = 1;
// Values that a norm reads, and that so stay in float32.
constexpr ValueId kQueryLatent = 2;
constexpr ValueId kKvLatent = 3;
constexpr ValueId kScanned = 4;
/// A family may use this number and any above it.
constexpr ValueId kSpare = 5;

/// What the routed experts read, and the sum of their outputs if that needs more work.
constexpr ValueId kExpertInput = -1;
constexpr ValueId kRouted = -2;
/// A sublayer's output, before it joins the residual streams.
constexpr ValueId kSublayerSum = -3;
/// The weights with which it will join them.
constexpr ValueId kStreamWeights = -4;
// What later blocks take over from attention.
constexpr ValueId kSelection = -5;
constexpr ValueId kSharedKv = -6;
constexpr ValueId kSharedSlidingKv = -7;
/// A copy of the tokens' embeddings.
constexpr ValueId kTokenEmbedding = -8;
[[nodiscard]] constexpr ValueId stream_value(Index stream) {
  return kTokenEmbedding - 1 - static_cast<ValueId>(stream);
}

[[nodiscard]] constexpr bool stays_with_track(ValueId value) { return value <= kResidual; }
[[nodiscard]] constexpr bool outlasts_block(ValueId value) { return value <= kSelection; }
/// Such a value has the shape of the residual stream, and lasts through the whole model.
[[nodiscard]] constexpr bool is_in_snapshots(ValueId value) { return value <= kTokenEmbedding; }

/// Rows that an op reads, of one of its layers or of a value that a layer was stored in.
struct RowSource {
  /// 0 if the op has no such input.
  Index count = 0;
  Index first = 0;
  /// Counts only the site's layers that are not stored.
  std::size_t layer = 0;
  std::optional<ValueId> value;
  /// The rows come in runs that start `step` apart, if others lie between them.
  Index run = 0;
  Index step = 0;

  [[nodiscard]] static RowSource of_layer(std::size_t layer, Index count, Index first = 0) {
    return {count, first, layer};
  }
  [[nodiscard]] static RowSource of_value(ValueId value, Index count, Index first = 0) {
    return {count, first, 0, value};
  }
  [[nodiscard]] RowSource in_runs(Index size, Index apart) const {
    return {count, first, layer, value, size, apart};
  }
  [[nodiscard]] bool exists() const { return count > 0; }
};

}  // namespace shardpress
