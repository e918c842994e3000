#pragma once

#include <array>
#include <memory>
#include <unordered_map>

#include "device/cuda/queue.h"

namespace shardpress::cuda {

/// Page-locked host memory. Locking is slow and freeing waits for the GPU, so what is released is
/// kept for the next block, which asks for the same sizes.
class PinnedPool {
 public:
  /// `threads` bring in the pages of a large allocation.
  explicit PinnedPool(int threads) : threads_(threads) {}

  /// Returns null if `bytes` is 0.
  [[nodiscard]] void* allocate(Index bytes);
  void release(void* memory) noexcept;

 private:
  struct Lease {
    std::shared_ptr<void> memory;
    Index bytes;
    bool idle;
  };

  int threads_;
  std::unordered_map<void*, Lease> leases_;
  Index busy_bytes_ = 0;
  Index idle_bytes_ = 0;
  Index peak_busy_bytes_ = 0;
};

/// Takes pageable memory to the device by way of a pinned ring buffer. CUDA does not promise to
/// have read a pageable source by the time that an asynchronous copy returns.
class UploadRing {
 public:
  UploadRing(PinnedPool& pool, const Queue& queue);

  /// Implements `Backend::upload`. It waits only if the ring is full.
  void upload(std::span<const std::byte> host, void* to);

 private:
  static constexpr Index kSegmentBytes = Index{2} << 20;

  const Queue& queue_;
  /// The end of each segment's copies, once it has been filled.
  std::array<Mark, 4> ends_;
  std::byte* memory_;
  std::size_t segment_ = 0;
  Index used_ = 0;
};

}  // namespace shardpress::cuda
