#pragma once

// The GPU's teams of threads; `Solo` documents their methods. They reduce in a fixed order, so
// their bits do not depend on how threads are scheduled.

#include <cuda_runtime.h>

#include "device/kernels/teams.h"

namespace shardpress::cuda {

constexpr int kWarpSize = 32;

/// A warp, whose members differ in `threadIdx.x`.
struct RowTeam {
  static constexpr int kSize = kWarpSize;
  static constexpr unsigned kAll = 0xFFFFFFFFU;

  [[nodiscard]] __device__ static int member() { return static_cast<int>(threadIdx.x); }

  template <class T>
  [[nodiscard]] __device__ static T sum(T value) {
    for (int step = kSize / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAll, value, step);
    return value;
  }
  template <class T>
  [[nodiscard]] __device__ static T max(T value) {
    for (int step = kSize / 2; step > 0; step /= 2) {
      const T other = __shfl_xor_sync(kAll, value, step);
      value = other > value ? other : value;
    }
    return value;
  }
  [[nodiscard]] __device__ static std::int32_t sum_before(std::int32_t value) {
    std::int32_t before = 0;
    for (int step = 1; step < kSize; step *= 2) {
      const std::int32_t other = __shfl_xor_sync(kAll, value, step);
      if ((member() & step) != 0) before += other;
      value += other;
    }
    return before;
  }
  __device__ static void increment(std::int32_t& counter) { atomicAdd(&counter, 1); }
  __device__ static void meet() { __syncwarp(); }
};

/// All the threads of a block.
struct BlockTeam {
  static constexpr int kSize = 128;
  /// On an H100, GPTQ is a fifth faster with 16 sums in registers than with 32.
  static constexpr int kPanel = 16;

  [[nodiscard]] __device__ static int member() { return static_cast<int>(threadIdx.x); }
  __device__ static void meet() { __syncthreads(); }
};

/// The threads of a block that share `threadIdx.x`. A warp is one member of 32 teams, so it reads
/// neighbouring columns.
struct ColumnTeam {
  static constexpr int kSize = 16;

  [[nodiscard]] __device__ static int member() { return static_cast<int>(threadIdx.y); }

  __device__ static void sum_lanes(Strip& values) { values[0] = pool(values[0], true); }
  __device__ static void max_lanes(Strip& values) { values[0] = pool(values[0], false); }

 private:
  __device__ static float pool(float own, bool add) {
    __shared__ float parts[kSize][kWarpSize];
    parts[threadIdx.y][threadIdx.x] = own;
    __syncthreads();
    float result = parts[0][threadIdx.x];
    for (int other = 1; other < kSize; ++other) {
      const float part = parts[other][threadIdx.x];
      result = add ? result + part : larger(result, part);
    }
    __syncthreads();  // The next call must not overwrite `parts` while they are being read.
    return result;
  }
};

}  // namespace shardpress::cuda
