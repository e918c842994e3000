#include "device/cpu/pool.h"

#include <sys/mman.h>

#include <new>

namespace shardpress::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr Index kSmallestMapped = Index{64} << 10;
constexpr Index kPage = 4096;

}  // namespace

void* Pool::allocate(Index bytes) {
  if (bytes < kSmallestMapped) return ::operator new(bytes, kAlignment);
  bytes = round_up(bytes, kPage);
  const std::scoped_lock lock(mutex_);

  // A block of about the same size keeps most of its pages.
  auto nearest = idle_.lower_bound(bytes);
  if (nearest == idle_.end() || nearest->first > bytes + bytes / 2) {
    nearest = nearest != idle_.begin() && std::prev(nearest)->first > bytes / 2 ? std::prev(nearest)
                                                                                : idle_.end();
  }
  void* memory = nullptr;
  if (nearest == idle_.end()) {
    memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    ::madvise(memory, bytes, MADV_HUGEPAGE);
  } else {
    const auto [size, start] = *nearest;
    memory = size == bytes ? start : ::mremap(start, size, bytes, MREMAP_MAYMOVE);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    idle_bytes_ -= size;
    idle_.erase(nearest);
  }
  busy_[memory] = bytes;
  busy_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, busy_bytes_);
  while (busy_bytes_ + idle_bytes_ > peak_bytes_) {
    const auto enough = idle_.lower_bound(busy_bytes_ + idle_bytes_ - peak_bytes_);
    unmap(enough != idle_.end() ? enough : std::prev(enough));
  }
  return memory;
}

void Pool::release(void* memory) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto block = busy_.extract(memory);
  if (!block) return ::operator delete(memory, kAlignment);
  busy_bytes_ -= block.mapped();
  try {
    idle_.emplace(block.mapped(), memory);
    idle_bytes_ += block.mapped();
  } catch (const std::bad_alloc&) {
    ::munmap(memory, block.mapped());
  }
}

void Pool::unmap(Idle::iterator block) noexcept {
  ::munmap(block->second, block->first);
  idle_bytes_ -= block->first;
  idle_.erase(block);
}

void Pool::shed() noexcept {
  const std::scoped_lock lock(mutex_);
  while (!idle_.empty()) unmap(idle_.begin());
  peak_bytes_ = busy_bytes_;
}

}  // namespace shardpress::cpu
