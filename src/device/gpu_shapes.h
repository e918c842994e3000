#pragma once

// The shapes in which the CUDA back end works. They need no CUDA, so that a login node can plan.

#include "device/backend.h"

namespace shardpress {

[[nodiscard]] TileSizes gpu_tile_sizes(Index hidden_size);

/// What cuBLAS's manual recommends for each stream: 32 MiB from Hopper on, and 4 MiB before.
constexpr Index blas_workspace_bytes(int generation) {
  return Index{generation >= 9 ? 32 : 4} << 20;
}
/// The streams over which products, and heads, are spread.
constexpr Index kGpuQueues = 4;

/// Samples that are attended together, each padded with zeros to one length. The padding comes
/// last, so no real query sees it.
struct SampleGroup {
  static constexpr int kMost = 16;
  /// How many of each are attended at once.
  static constexpr Index kQueries = 512;
  /// With these two steps, tensor cores take every product, and each head starts at a multiple of
  /// 256 bytes.
  static constexpr Index kLengthStep = 16;
  static constexpr Index kPitchStep = 8;

  /// The samples' columns in their batch.
  int begins[kMost];
  int ends[kMost];
  int count = 0;
  int length = 0;

  [[nodiscard]] constexpr Index columns() const { return Index{count} * length; }
};

/// Longest first, and padded to no more than twice their length.
[[nodiscard]] std::vector<SampleGroup> group_samples(std::span<const Range> samples);
[[nodiscard]] Index gpu_attention_bytes(const Attention& attention);

/// A recent GPU with this budget, for planning where there is none.
[[nodiscard]] std::unique_ptr<Processor> imagine_gpu(Index budget);

}  // namespace shardpress
