#pragma once

// Runs any functor of device/kernels on the GPU. Grids are capped and threads stride over the rest,
// so no extent is too large.

#include <bit>

#include "device/cuda/check.h"
#include "device/cuda/deadline.h"
#include "device/cuda/teams.cuh"
#include "device/gpu_shapes.h"

namespace shardpress::cuda {

constexpr int kBlockThreads = 256;
constexpr int kRowsPerBlock = kBlockThreads / RowTeam::kSize;

/// The functors of one launch, which `blockIdx.z` chooses among.
template <class Functor>
struct Several {
  /// Before CUDA 12.1, a kernel's parameters may take only 4096 bytes.
  static constexpr int kMost = sizeof(Functor) <= 480 ? kGpuLanes : kGpuLanes / 2;

  Functor functors[kMost];
  Extent extents[kMost];
};

/// The lanes that a thread takes at once.
template <class Functor>
constexpr Index kThreadLanes = Elementwise<Functor> ? kVectorLanes : 1;

template <class Functor>
__global__ void __launch_bounds__(kBlockThreads)
    run_lanes(const __grid_constant__ Several<Functor> several) {
  const Functor& functor = several.functors[blockIdx.z];
  const Extent extent = several.extents[blockIdx.z];
  constexpr Index kWidth = kThreadLanes<Functor>;
  const Index first_lane = (Index{blockIdx.x} * blockDim.x + threadIdx.x) * kWidth;
  for (Index row = Index{blockIdx.y} * blockDim.y + threadIdx.y; row < extent.rows;
       row += Index{gridDim.y} * blockDim.y) {
    for (Index lane = first_lane; lane < extent.lanes; lane += kWidth * gridDim.x * blockDim.x) {
      const Index left = extent.lanes - lane;
      functor(row, lane,
              Elementwise<Functor> ? static_cast<int>(left < kWidth ? left : kWidth) : 1);
    }
  }
}

template <class Functor>
__global__ void __launch_bounds__(kBlockThreads)
    run_rows(const __grid_constant__ Several<Functor> several) {
  for (Index row = Index{blockIdx.x} * kRowsPerBlock + threadIdx.y;
       row < several.extents[blockIdx.z].rows; row += Index{gridDim.x} * kRowsPerBlock) {
    several.functors[blockIdx.z](row, RowTeam{});
  }
}

template <class Functor>
__global__ void __launch_bounds__(BlockTeam::kSize)
    run_long_rows(const __grid_constant__ Several<Functor> several) {
  for (Index row = blockIdx.x; row < several.extents[blockIdx.z].rows; row += gridDim.x)
    several.functors[blockIdx.z](row, BlockTeam{});
}

/// A block takes `kLanes` neighbouring lanes of a row.
template <class Functor, class Team, int kLanes, int kThreads>
__global__ void __launch_bounds__(kThreads)
    run_columns(const __grid_constant__ Several<Functor> several) {
  const Extent extent = several.extents[blockIdx.z];
  for (Index row = blockIdx.y; row < extent.rows; row += gridDim.y) {
    for (Index first = Index{blockIdx.x} * kLanes; first < extent.lanes;
         first += Index{gridDim.x} * kLanes) {
      // A thread past the last lane does nothing, but must meet the others at their barriers.
      const Index lane = first + threadIdx.x;
      several.functors[blockIdx.z](row, lane, lane < extent.lanes ? 1 : 0, Team{});
    }
  }
}

/// Caps a grid at enough blocks to fill any GPU many times, and few enough for either dimension.
inline dim3 capped_grid(Index columns, Index rows) {
  constexpr Index kMostBlocks = 16384;
  const Index x = std::min(columns, kMostBlocks);
  return {static_cast<unsigned>(x), static_cast<unsigned>(std::min(rows, kMostBlocks / x))};
}

template <class Parameter>
void start_kernel(void (*kernel)(Parameter), dim3 grid, dim3 block, cudaStream_t stream,
                  const Parameter& parameter) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = stream;
  const DeviceCall call;
  check(cudaLaunchKernelEx(&config, kernel, parameter), "launching a kernel");
}

/// Runs the first `count` functors, on a grid that covers the largest.
template <class Functor>
void run(Several<Functor> several, unsigned count, cudaStream_t stream) {
  static_assert(sizeof several <= 4096);
  Extent extent{};
  for (unsigned i = 0; i < count; ++i) {
    const Extent own = several.functors[i].extent();
    if (own.rows == 0 || own.lanes == 0) continue;
    several.extents[i] = own;
    extent = {std::max(extent.rows, own.rows), std::max(extent.lanes, own.lanes)};
  }
  if (extent.rows == 0) return;
  const auto start = [&](void (*kernel)(Several<Functor>), dim3 grid, dim3 block) {
    start_kernel(kernel, {grid.x, grid.y, count}, block, stream, several);
  };
  constexpr int kTeam = BlockTeam::kSize;
  if constexpr (teamwork_of<Functor>() == Teamwork::kAlongRow) {
    start(run_rows<Functor>, capped_grid(ceil_div(extent.rows, kRowsPerBlock), 1),
          {RowTeam::kSize, kRowsPerBlock});
  } else if constexpr (teamwork_of<Functor>() == Teamwork::kAlongLongRow) {
    // These go over a row many times, so the rows under way must fit in the cache together.
    constexpr Index kMostRows = 528;
    start(run_long_rows<Functor>, capped_grid(std::min(extent.rows, kMostRows), 1), kTeam);
  } else if constexpr (teamwork_of<Functor>() == Teamwork::kDownColumns) {
    start(run_columns<Functor, ColumnTeam, kWarpSize, kWarpSize * ColumnTeam::kSize>,
          capped_grid(ceil_div(extent.lanes, kWarpSize), extent.rows),
          {kWarpSize, ColumnTeam::kSize});
  } else if constexpr (teamwork_of<Functor>() == Teamwork::kAcrossLanes) {
    start(run_columns<Functor, BlockTeam, kTeam, kTeam>,
          capped_grid(ceil_div(extent.lanes, kTeam), extent.rows), kTeam);
  } else {
    const Index columns = ceil_div(extent.lanes, kThreadLanes<Functor>);
    // Small blocks spread a few long-running threads over more multiprocessors.
    const unsigned threads = extent.rows * columns < 65536 ? 64 : kBlockThreads;
    const unsigned width = std::bit_ceil(static_cast<unsigned>(std::min<Index>(columns, threads)));
    const unsigned height = threads / width;
    start(run_lanes<Functor>, capped_grid(ceil_div(columns, width), ceil_div(extent.rows, height)),
          {width, height});
  }
}

template <class Functor>
void run(const Functor& functor, cudaStream_t stream) {
  run(Several<Functor>{.functors = {functor}}, 1, stream);
}

}  // namespace shardpress::cuda
