#pragma once

// Runs any functor of device/kernels on the GPU. Grids are capped and threads stride over the rest,
// so no extent is too large.

#include <bit>

#include "device/cuda/check.h"
#include "device/cuda/teams.cuh"

namespace shardpress::cuda {

constexpr int kBlockThreads = 256;
constexpr int kRowsPerBlock = kBlockThreads / RowTeam::kSize;

template <class Functor>
__global__ void __launch_bounds__(kBlockThreads)
    run_lanes(const __grid_constant__ Functor functor, Extent extent) {
  const Index first_lane = Index{blockIdx.x} * blockDim.x + threadIdx.x;
  for (Index row = Index{blockIdx.y} * blockDim.y + threadIdx.y; row < extent.rows;
       row += Index{gridDim.y} * blockDim.y) {
    for (Index lane = first_lane; lane < extent.lanes; lane += Index{gridDim.x} * blockDim.x) {
      functor(row, lane, 1);
    }
  }
}

template <class Functor>
__global__ void __launch_bounds__(kBlockThreads)
    run_rows(const __grid_constant__ Functor functor, Extent extent) {
  for (Index row = Index{blockIdx.x} * kRowsPerBlock + threadIdx.y; row < extent.rows;
       row += Index{gridDim.x} * kRowsPerBlock) {
    functor(row, RowTeam{});
  }
}

template <class Functor>
__global__ void __launch_bounds__(kWarpSize* ColumnTeam::kSize)
    run_columns(const __grid_constant__ Functor functor, Extent extent) {
  for (Index row = blockIdx.y; row < extent.rows; row += gridDim.y) {
    for (Index first = Index{blockIdx.x} * kWarpSize; first < extent.lanes;
         first += Index{gridDim.x} * kWarpSize) {
      // A thread past the last lane does nothing, but must meet the others at their barriers.
      const Index lane = first + threadIdx.x;
      functor(row, lane, lane < extent.lanes ? 1 : 0, ColumnTeam{});
    }
  }
}

/// Caps a grid at enough blocks to fill any GPU many times, and few enough for either dimension.
inline dim3 capped_grid(Index columns, Index rows) {
  constexpr Index kMostBlocks = 16384;
  const Index x = std::min(columns, kMostBlocks);
  return {static_cast<unsigned>(x), static_cast<unsigned>(std::min(rows, kMostBlocks / x))};
}

template <class Functor>
void run(const Functor& functor, cudaStream_t stream) {
  const Extent extent = functor.extent();
  if (extent.rows == 0 || extent.lanes == 0) return;
  const auto start = [&](void (*kernel)(Functor, Extent), dim3 grid, dim3 block) {
    cudaLaunchConfig_t config{};
    config.gridDim = grid;
    config.blockDim = block;
    config.stream = stream;
    check(cudaLaunchKernelEx(&config, kernel, functor, extent), "launching a kernel");
  };
  if constexpr (teamwork_of<Functor>() == Teamwork::kAlongRow) {
    start(run_rows<Functor>, capped_grid(ceil_div(extent.rows, kRowsPerBlock), 1),
          {RowTeam::kSize, kRowsPerBlock});
  } else if constexpr (teamwork_of<Functor>() == Teamwork::kDownColumns) {
    start(run_columns<Functor>, capped_grid(ceil_div(extent.lanes, kWarpSize), extent.rows),
          {kWarpSize, ColumnTeam::kSize});
  } else {
    // Small blocks spread a few long-running threads over more multiprocessors.
    const unsigned threads = extent.rows * extent.lanes < 65536 ? 64 : kBlockThreads;
    const unsigned width =
        std::bit_ceil(static_cast<unsigned>(std::min<Index>(extent.lanes, threads)));
    const unsigned height = threads / width;
    start(run_lanes<Functor>,
          capped_grid(ceil_div(extent.lanes, width), ceil_div(extent.rows, height)),
          {width, height});
  }
}

}  // namespace shardpress::cuda
