#pragma once

// The shapes in which the CUDA back end works. They need no CUDA, so that a login node can plan.

#include "device/backend.h"

namespace shardpress {

[[nodiscard]] TileSizes gpu_tile_sizes(Index hidden_size);

/// The workspace per stream that cuBLAS's manual recommends: 32 MiB from Hopper on, 4 MiB before.
constexpr Index blas_workspace_bytes(int generation) {
  return Index{generation >= 9 ? 32 : 4} << 20;
}
/// The number of CUDA streams over which GEMMs and attention heads are spread.
constexpr Index kGpuQueues = 4;
/// The most kernels in one launch, and so the most experts that are worked on at once.
constexpr int kGpuLanes = 8;

/// Samples that attend in the same launches, each padded with zeros to the same length. The
/// padding comes last, so the causal mask hides it from real queries.
struct SampleGroup {
  static constexpr int kMost = 16;
  /// The most queries of each sample that one GEMM takes.
  static constexpr Index kQueries = 512;
  /// Lengths and head sizes are rounded up to these steps, so that tensor cores take every GEMM and
  /// each head starts at a multiple of 256 bytes.
  static constexpr Index kLengthStep = 16;
  static constexpr Index kPitchStep = 8;

  /// The samples' columns in their batch.
  int begins[kMost];
  int ends[kMost];
  int count = 0;
  int length = 0;

  [[nodiscard]] constexpr Index columns() const { return Index{count} * length; }
};

/// The columns that the pooled entries of this many tokens take among the scores.
constexpr Index pooled_columns(Index tokens, Index pool_rate) {
  return pool_rate > 0 ? round_up(tokens / pool_rate, SampleGroup::kLengthStep) : 0;
}

/// Groups samples by length, longest first, so that none is padded to more than twice its length.
[[nodiscard]] std::vector<SampleGroup> group_samples(std::span<const Range> samples);
constexpr int kLargestFusedHead = 256;
/// Whether one kernel does it all. Otherwise the scores pass through device memory.
[[nodiscard]] bool is_fused_on_gpu(const Attention& attention);
/// The heads that one batched GEMM takes. cuBLAS's bits follow the count, so it is the same on
/// every rank, and heads of zeros fill up the last.
[[nodiscard]] Index heads_in_batch(const Attention& attention);
[[nodiscard]] Index gpu_attention_bytes(const Attention& attention);
[[nodiscard]] Index gpu_attention_launches(const Attention& attention);

/// A recent GPU with this budget, for planning where there is none.
[[nodiscard]] std::unique_ptr<Processor> imagine_gpu(Index budget);

}  // namespace shardpress
