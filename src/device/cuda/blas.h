#pragma once

#include <cublas_v2.h>

#include <deque>
#include <functional>
#include <string>

#include "device/buffer.h"
#include "device/cuda/queue.h"
#include "device/gpu_shapes.h"

namespace shardpress::cuda {

/// `count` products of one shape, whose matrices lie these many values apart.
struct Repeats {
  Index count;
  Index a_step;
  Index b_step;
  Index c_step;
};

/// cuBLAS on one queue. With a handle and a workspace of its own, a product's bits do not depend on
/// what other queues are doing.
class Blas {
 public:
  Blas(const Queue& queue, Buffer<std::byte> workspace);

  [[nodiscard]] static std::string describe();

  [[nodiscard]] cudaStream_t stream() const { return stream_; }

  void gemm(const Gemm& product) const;
  void gemm(const Gemm& first, Repeats repeats) const;

 private:
  void call_once(const Gemm& product) const;

  cudaStream_t stream_;
  Buffer<std::byte> workspace_;
  Handle<cublasHandle_t, cublasDestroy_v2> handle_;
};

/// Runs products side by side, since one tile alone does not fill a GPU.
class GemmQueue {
 public:
  static constexpr Index kQueues = kGpuQueues;

  GemmQueue(Backend& device, const Queue& main, Index workspace_bytes);

  [[nodiscard]] const Queue& main() const { return main_; }
  /// Has `task` queue its work for each index, at this place in the main queue's order. Indices
  /// that are equal modulo `kQueues` share a queue, and the others may run at the same time.
  void spread(Index count, const std::function<void(Index, const Blas&)>& task) const;
  void gemm(std::span<const Gemm> gemms) const;

 private:
  const Queue& main_;
  std::deque<Queue> side_queues_;
  /// The main queue's, then one for each side queue.
  std::deque<Blas> blas_;
};

}  // namespace shardpress::cuda
