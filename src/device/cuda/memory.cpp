#include "device/cuda/memory.h"

#include <fmt/format.h>

#include <cstring>

#include "base/strings.h"
#include "device/cuda/deadline.h"

namespace shardpress::cuda {

DevicePool::DevicePool(int gpu, const Queue& queue) : queue_(queue) {
  constexpr const char* kWhat = "setting up the GPU's memory pool";
  cudaMemPool_t pool = nullptr;
  check(cudaDeviceGetDefaultMemPool(&pool, gpu), kWhat);
  // By default the pool hands its free memory back at every wait, and has to map it again.
  std::uint64_t kept = std::numeric_limits<std::uint64_t>::max();
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept), kWhat);
}

void* DevicePool::allocate(Index bytes) {
  if (bytes == 0) return nullptr;
  const auto describe = [&] {
    return fmt::format("cannot allocate {} on top of the {} that this rank uses",
                       format_bytes(bytes), format_bytes(usage_.used));
  };
  if (bytes > usage_.budget - usage_.used) {
    throw RunError("device memory", describe() + ", within " + format_bytes(usage_.budget),
                   "raise --device-memory, or spread the job over more GPUs");
  }
  const DeviceCall call;
  void* memory = nullptr;
  const cudaError_t status = cudaMallocAsync(&memory, bytes, queue_.get());
  if (status == cudaErrorMemoryAllocation) fail_for_memory("ran out: " + describe());
  check(status, "allocating device memory");
  sizes_[memory] = bytes;
  usage_.used += bytes;
  usage_.peak = std::max(usage_.peak, usage_.used);
  return memory;
}

void DevicePool::release(void* memory) noexcept {
  const auto entry = sizes_.find(memory);
  if (entry == sizes_.end()) return;
  usage_.used -= entry->second;
  sizes_.erase(entry);
  const DeviceCall call;
  // This fails only on a broken GPU, which the next wait reports.
  static_cast<void>(cudaFreeAsync(memory, queue_.get()));
}

void* PinnedPool::allocate(Index bytes) {
  if (bytes == 0) return nullptr;
  busy_bytes_ += bytes;
  peak_busy_bytes_ = std::max(peak_busy_bytes_, busy_bytes_);
  for (auto& [memory, lease] : leases_) {
    if (!lease.idle || lease.bytes != bytes) continue;
    lease.idle = false;
    idle_bytes_ -= bytes;
    return memory;
  }
  const DeviceCall call;
  // Cached sizes that are never reused must not pile up beyond the budget, which covers the peak.
  constexpr Index kMostSpare = Index{256} << 20;
  if (busy_bytes_ + idle_bytes_ > peak_busy_bytes_ + std::min(peak_busy_bytes_, kMostSpare)) {
    std::erase_if(leases_, [](const auto& entry) { return entry.second.idle; });
    idle_bytes_ = 0;
  }
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocDefault);
  if (status == cudaErrorMemoryAllocation) {
    throw RunError(
        "host memory",
        fmt::format("cannot lock {} for transfers to the GPU", format_bytes(busy_bytes_)),
        "give each rank more host memory, use more ranks, or calibrate on fewer tokens");
  }
  check(status, "allocating pinned memory");
  leases_.emplace(memory, Lease{Handle<void*, cudaFreeHost>(memory), bytes, false});
  return memory;
}

void PinnedPool::release(void* memory) noexcept {
  const auto entry = leases_.find(memory);
  if (entry == leases_.end()) return;
  entry->second.idle = true;
  busy_bytes_ -= entry->second.bytes;
  idle_bytes_ += entry->second.bytes;
}

UploadRing::UploadRing(PinnedPool& pool, const Queue& queue)
    : queue_(queue),
      memory_(static_cast<std::byte*>(pool.allocate(std::ssize(ends_) * kSegmentBytes))) {}

void UploadRing::upload(std::span<const std::byte> host, void* to) {
  for_each_piece({0, std::ssize(host)}, kSegmentBytes, [&](Range piece) {
    if (used_ + piece.size() > kSegmentBytes) {
      ends_.at(segment_) = queue_.mark(queue_);
      segment_ = (segment_ + 1) % ends_.size();
      if (const Mark& end = ends_.at(segment_)) end->wait();
      used_ = 0;
    }
    std::byte* staged = memory_ + segment_ * kSegmentBytes + used_;
    std::memcpy(staged, host.data() + piece.begin, piece.size());
    queue_.copy(static_cast<std::byte*>(to) + piece.begin, staged, piece.size(),
                cudaMemcpyHostToDevice);
    used_ += round_up(piece.size(), 64);
  });
}

}  // namespace shardpress::cuda
