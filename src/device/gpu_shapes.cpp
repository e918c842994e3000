#include "device/gpu_shapes.h"

#include <algorithm>
#include <bit>

namespace shardpress {
namespace {

class ImaginedGpu final : public Processor {
 public:
  explicit ImaginedGpu(Index budget) : budget_(budget) {}

  [[nodiscard]] std::string describe() const override { return "an assumed H100"; }
  [[nodiscard]] TileSizes tile_sizes(Index hidden_size) const override {
    return gpu_tile_sizes(hidden_size);
  }
  [[nodiscard]] Precision fastest_precision() const override { return Precision::kBfloat16; }
  [[nodiscard]] std::optional<DeviceMemory> memory() const override {
    constexpr Index kUsed = kGpuQueues * blas_workspace_bytes(9);
    return DeviceMemory{budget_, kUsed, kUsed};
  }
  [[nodiscard]] int lanes() const override { return kGpuLanes; }
  // Only cuSOLVER knows its workspace size, so allow it a copy of the matrix.
  [[nodiscard]] Index cholesky_bytes(Index size) const override { return padded_bytes(size, size); }
  [[nodiscard]] Index attention_bytes(const Attention& attention) const override {
    return gpu_attention_bytes(attention);
  }

 private:
  Index budget_;
};

}  // namespace

TileSizes gpu_tile_sizes(Index hidden_size) {
  constexpr Index kTallest = 512;
  // An eighth of the hidden size gives each GPU of a node a tile. Large tiles are multiples of
  // cuBLAS's own 128 rows.
  const Index eighth = ceil_div(hidden_size, 8);
  const Index tile = std::min(round_up(eighth, eighth > 128 ? 128 : 16), kTallest);
  return {.tile_rows = tile,
          .hessian_rows = tile,
          .batch_tokens = std::clamp<Index>(4 * hidden_size, 256, 16384),
          .panel_rows = std::max<Index>(2 * tile, 256),
          .expert_rows = 16 * kTallest,
          .expert_hessian_rows = std::min(4 * tile, 2 * kTallest),
          .solver_columns = 128,
          // More tiles than the residual stream has would busy no further rank.
          .most_tiles = static_cast<Index>(std::bit_ceil(
              static_cast<std::size_t>(std::max<Index>(8, ceil_div(hidden_size, tile)))))};
}

std::vector<SampleGroup> group_samples(std::span<const Range> samples) {
  std::vector<Range> sorted(samples.begin(), samples.end());
  std::ranges::stable_sort(sorted, std::greater{}, &Range::size);
  std::vector<SampleGroup> groups;
  for (const Range sample : sorted) {
    // Batches are bounded by `batch_tokens` or by one sample's length, so columns fit in an int.
    const auto length = static_cast<int>(round_up(sample.size(), SampleGroup::kLengthStep));
    if (groups.empty() || groups.back().count == SampleGroup::kMost ||
        length < groups.back().length / 2) {
      groups.push_back({.length = length});
    }
    SampleGroup& group = groups.back();
    group.begins[group.count] = static_cast<int>(sample.begin);
    group.ends[group.count++] = static_cast<int>(sample.end);
  }
  return groups;
}

bool is_fused_on_gpu(const Attention& attention) {
  return attention.output.precision == Precision::kBfloat16 && attention.pool_rate == 0 &&
         std::max(attention.head_size, attention.value_size) <= kLargestFusedHead;
}

Index heads_in_batch(const Attention& attention) {
  return std::clamp<Index>(attention.all_heads / 8, 1, 4);
}

Index gpu_attention_bytes(const Attention& attention) {
  const Index key_pitch = round_up(attention.head_size, SampleGroup::kPitchStep);
  const Index value_pitch = round_up(attention.value_size, SampleGroup::kPitchStep);
  const Index operand = bytes_per_value(attention.output.precision);
  if (is_fused_on_gpu(attention)) {
    Index columns = 0;
    for (const SampleGroup& group : group_samples(attention.samples))
      columns = std::max(columns, group.columns());
    return attention.keys.rows / attention.head_size * (key_pitch + value_pitch) * columns *
           operand;
  }
  const Index at_once = heads_in_batch(attention);
  const Index heads = round_up(attention.queries.rows / attention.head_size, at_once);
  const Index sum = bytes_per_value(Precision::kFloat32);
  const Index staged = heads * ((2 * key_pitch + value_pitch) * operand + (value_pitch + 1) * sum) +
                       (attention.pool_rate > 0 ? at_once * key_pitch * operand : 0);
  Index most = 0;
  for (const SampleGroup& group : group_samples(attention.samples)) {
    const Index scores = std::min(kGpuQueues * at_once, heads) *
                         std::min<Index>(SampleGroup::kQueries, group.length);
    const Index seen =
        group.columns() + group.count * pooled_columns(group.length, attention.pool_rate);
    most = std::max(most, group.columns() * staged + seen * scores * (operand + sum));
  }
  return most;
}

Index gpu_attention_launches(const Attention& attention) {
  if (is_fused_on_gpu(attention)) return 2 * std::ssize(group_samples(attention.samples));
  const Index batches =
      ceil_div(attention.queries.rows / attention.head_size, heads_in_batch(attention));
  Index launches = 0;
  for (const SampleGroup& group : group_samples(attention.samples)) {
    launches += 2 + batches * ceil_div(group.length, SampleGroup::kQueries) *
                        (attention.pool_rate > 0 ? 5 : 3);
  }
  return launches;
}

std::unique_ptr<Processor> imagine_gpu(Index budget) {
  return std::make_unique<ImaginedGpu>(budget);
}

}  // namespace shardpress
