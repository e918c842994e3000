#include "device/cuda/pinned_memory.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <cstring>
#include <thread>
#include <vector>

#include "base/strings.h"
#include "device/cuda/deadline.h"

namespace shardpress::cuda {
namespace {

constexpr Index kHugePage = Index{2} << 20;

bool is_pinned(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) return false;
  check(status, "allocating pinned memory");
  return true;
}

std::shared_ptr<void> pin_small(Index bytes) {
  void* memory = nullptr;
  if (!is_pinned(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault))) return nullptr;
  return Handle<void*, cudaFreeHost>(memory);
}

// Only for speed: where the system declines, pinning brings in the pages itself.
void bring_in(std::byte* memory, Index bytes, int threads) {
  constexpr int kPopulateForWriting = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  ::madvise(memory, bytes, MADV_HUGEPAGE);
  std::vector<std::jthread> workers;
  for_each_piece({0, bytes}, round_up(ceil_div(bytes, threads), kHugePage), [&](Range piece) {
    workers.emplace_back(
        [=] { ::madvise(memory + piece.begin, piece.size(), kPopulateForWriting); });
  });
}

// cudaHostAlloc brings in small pages on one thread, which takes seven times as long as this.
std::shared_ptr<void> pin_large(Index bytes, int threads) {
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  const std::shared_ptr<void> pages(memory, [bytes](void* start) { ::munmap(start, bytes); });
  bring_in(static_cast<std::byte*>(memory), bytes, threads);
  if (!is_pinned(cudaHostRegister(memory, bytes, cudaHostRegisterDefault))) return nullptr;
  return {memory, [pages](void* start) { static_cast<void>(cudaHostUnregister(start)); }};
}

}  // namespace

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
  const std::shared_ptr<void> memory =
      bytes < 2 * kHugePage ? pin_small(bytes) : pin_large(bytes, threads_);
  if (!memory) {
    throw RunError(
        "host memory",
        fmt::format("cannot lock {} for transfers to the GPU", format_bytes(busy_bytes_)),
        "give each rank more host memory, use more ranks, or calibrate on fewer tokens");
  }
  leases_.emplace(memory.get(), Lease{memory, bytes, false});
  return memory.get();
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
