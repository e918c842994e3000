// Stages the keys and values for the fused kernel, and chooses its shape.

#include "device/cuda/attention.h"
#include "device/cuda/fused_attention.cuh"
#include "device/cuda/launch.cuh"

namespace shardpress::cuda {
namespace {

/// Takes the first shape that the heads fit.
template <class Shape, class... Larger>
void launch_fitting(const FusedAttention& problem, cudaStream_t stream) {
  if constexpr (sizeof...(Larger) > 0) {
    if (problem.key_layout.head_size > Shape::kKeySize ||
        problem.value_layout.head_size > Shape::kValueSize)
      return launch_fitting<Larger...>(problem, stream);
  }
  const SampleGroup& group = problem.key_layout.group;
  const dim3 grid(static_cast<unsigned>(ceil_div(group.length, Shape::kQueries)),
                  static_cast<unsigned>(problem.queries.rows / problem.key_layout.head_size),
                  static_cast<unsigned>(group.count));
  start_kernel(run_fused<Shape>, grid, Shape::kThreads, stream, problem);
}

}  // namespace

void attend_fused(const Attention& attention, const SampleGroup& group, Backend& device,
                  cudaStream_t stream) {
  const Index heads = attention.keys.rows / attention.head_size;
  std::vector<Buffer<std::uint16_t>> memory;
  const auto staging = [&](Matrix batch, Index head_size) {
    const GroupLayout layout = GroupLayout::of(group, head_size);
    const Index rows = heads * group.count * layout.pitch;
    auto* data =
        reinterpret_cast<std::byte*>(memory.emplace_back(device, rows * group.length).data());
    return StageHeads{
        batch, {data, rows, group.length, group.length, Precision::kBfloat16}, layout, 1, 0};
  };
  const StageHeads keys = staging(attention.keys, attention.head_size);
  const StageHeads values = staging(attention.values, attention.value_size);
  run(Several<StageHeads>{.functors = {keys, values}}, 2, stream);

  const Index window = attention.window > 0 ? attention.window : group.length;
  const FusedAttention problem{.queries = attention.queries,
                               .keys = keys.staged,
                               .values = values.staged,
                               .key_layout = keys.layout,
                               .value_layout = values.layout,
                               .output = attention.output,
                               .group_size = static_cast<int>(attention.group_size),
                               .first_in_group = static_cast<int>(attention.first_in_group),
                               .window = static_cast<int>(std::min<Index>(window, group.length)),
                               .score_scale = attention.score_scale,
                               .sinks = attention.sinks,
                               .soft_cap = attention.soft_cap,
                               .selection = attention.selection};
  // The fastest on an H100, among those that need no dynamic shared memory.
  launch_fitting<FusedShape<64, 64, 64, 4, 4>, FusedShape<128, 128, 64, 4, 2>,
                 FusedShape<192, 128, 64, 4, 2>,
                 FusedShape<kLargestFusedHead, kLargestFusedHead, 32, 8, 1>>(problem, stream);
}

}  // namespace shardpress::cuda
