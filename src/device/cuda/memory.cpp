#include "device/cuda/memory.h"

#include <fmt/format.h>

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

}  // namespace shardpress::cuda
