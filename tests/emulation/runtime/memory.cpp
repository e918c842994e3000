#include <algorithm>

#include "emulation/core/allocation.h"
#include "emulation/core/context.h"
#include "emulation/runtime/pool.h"

using namespace emulation;

namespace {

// One device's bytes, counted at the calls: a pool can reuse memory whose release is still pending.
struct Usage {
  Index plain = 0;
  Index pool_used = 0;
  Index pool_reserved = 0;
  Index pool_used_high = 0;
  Index pool_reserved_high = 0;
  std::uint64_t release_threshold = 0;

  void trim_pool(std::uint64_t keep) {
    const auto kept = static_cast<Index>(std::min<std::uint64_t>(pool_reserved, keep));
    pool_reserved = std::max(pool_used, kept);
  }
};

Index pinned_bytes = 0;

Usage& usage_of(int device) { return permanent<std::map<int, Usage>>()[device]; }
Usage& usage_of(cudaMemPool_t pool) { return *reinterpret_cast<Usage*>(pool); }

void raise_to(Index& peak, Index value) { peak = std::max(peak, value); }

void account(const Allocation& allocation, Index change) {
  if (allocation.pinned()) {
    raise_to(counter("peak_pinned_bytes"), pinned_bytes += change);
    return;
  }
  Usage& usage = usage_of(allocation.device);
  (allocation.kind == MemoryKind::kPool ? usage.pool_used : usage.plain) += change;
  raise_to(usage.pool_reserved, usage.pool_used);
  usage.trim_pool(settings().memory - usage.plain);
  raise_to(usage.pool_used_high, usage.pool_used);
  raise_to(usage.pool_reserved_high, usage.pool_reserved);
  raise_to(counter("peak_device_bytes"), usage.plain + usage.pool_used);
}

cudaError_t allocate(void** address, std::size_t size, MemoryKind kind, Stream* stream) {
  const bool pinned = kind == MemoryKind::kPinned;
  trace(pinned ? "host_alloc" : "malloc", stream == nullptr ? 0 : stream->id, "bytes={}", size);
  ++counter(pinned ? "pinned_allocations" : "allocations");
  const Usage& usage = usage_of(current_device());
  const std::size_t room =
      pinned ? Index{1} << 40 : settings().memory - usage.plain - usage.pool_used;
  if (size > room) return cudaErrorMemoryAllocation;
  *address = nullptr;
  if (size == 0) return cudaSuccess;

  Allocation& allocation = Allocation::reserve(kind, static_cast<Index>(size));
  account(allocation, allocation.bytes);
  *address = allocation.start;
  if (stream == nullptr) {
    allocation.map();
    close_device_memory();
  } else {
    submit(*stream, {.run = [&allocation] { allocation.map(); }});
    allocation.created = stream->end();
  }
  return cudaSuccess;
}

cudaError_t release(void* address, bool pinned, Stream* stream, std::string_view call) {
  if (address == nullptr) return cudaSuccess;
  Allocation* allocation = allocation_near(address);
  require(allocation != nullptr && allocation->start == address && allocation->pinned() == pinned &&
              !allocation->is_adopted,
          "{} was given an address that does not start an allocation of its kind", call);
  trace(pinned ? "free_host" : "free", stream == nullptr ? 0 : stream->id, "bytes={}",
        allocation->bytes);
  if (!pinned) ++counter("frees");
  allocation->retire(stream, call);
  account(*allocation, -allocation->bytes);
  if (stream == nullptr) {
    allocation->unmap();
  } else {
    submit(*stream, {.run = [allocation] { allocation->unmap(); }});
  }
  return cudaSuccess;
}

}  // namespace

void emulation::release_pool_excess() {
  Usage& usage = usage_of(current_device());
  usage.trim_pool(usage.release_threshold);
}

cudaError_t cudaMalloc(void** devPtr, std::size_t size) {
  return on_device([&] { return allocate(devPtr, size, MemoryKind::kDevice, nullptr); });
}

cudaError_t cudaMallocAsync(void** devPtr, std::size_t size, cudaStream_t hStream) {
  return on_device([&] {
    return allocate(devPtr, size, MemoryKind::kPool, &stream_of(hStream, "cudaMallocAsync"));
  });
}

cudaError_t cudaHostAlloc(void** pHost, std::size_t size, unsigned /*flags*/) {
  return on_device([&] { return allocate(pHost, size, MemoryKind::kPinned, nullptr); });
}

cudaError_t cudaMallocHost(void** ptr, std::size_t size) { return cudaHostAlloc(ptr, size, 0); }

cudaError_t cudaFree(void* devPtr) {
  return on_device([&] {
    // For memory from a pool, the manual promises no synchronization.
    const Allocation* allocation = allocation_near(devPtr);
    const bool waits = allocation != nullptr && allocation->kind == MemoryKind::kDevice;
    const cudaError_t status = waits ? synchronize_device() : cudaSuccess;
    return status == cudaSuccess ? release(devPtr, false, nullptr, "cudaFree") : status;
  });
}

cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) {
  return on_device([&] {
    return release(devPtr, false, &stream_of(hStream, "cudaFreeAsync"), "cudaFreeAsync");
  });
}

cudaError_t cudaFreeHost(void* ptr) {
  return on_device([&] { return release(ptr, true, nullptr, "cudaFreeHost"); });
}

cudaError_t cudaHostRegister(void* ptr, std::size_t size, unsigned /*flags*/) {
  return on_device([&] {
    trace("host_alloc", 0, "bytes={}", size);
    ++counter("pinned_allocations");
    const Allocation& allocation = Allocation::adopt(ptr, static_cast<Index>(size));
    account(allocation, allocation.bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaHostUnregister(void* ptr) {
  return on_device([&] {
    Allocation* allocation = allocation_near(ptr);
    require(allocation != nullptr && allocation->start == ptr && allocation->is_adopted,
            "cudaHostUnregister was given an address that was not registered");
    trace("free_host", 0, "bytes={}", allocation->bytes);
    allocation->retire(nullptr, "cudaHostUnregister");
    account(*allocation, -allocation->bytes);
    allocation->disown();
    return cudaSuccess;
  });
}

// The module's advice would bring in all pinned pages, and a dry run pins more than the host has.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): the linker's name
extern "C" int __wrap_madvise(void* /*start*/, std::size_t /*size*/, int /*advice*/) { return 0; }

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return on_device([&] {
    const Usage& usage = usage_of(current_device());
    *total = settings().memory;
    *free = settings().memory - usage.plain - usage.pool_reserved;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* memPool, int device) {
  return on_device([&] {
    if (device < 0 || device >= std::ssize(settings().gpus)) return cudaErrorInvalidDevice;
    *memPool = reinterpret_cast<cudaMemPool_t>(&usage_of(device));
    return cudaSuccess;
  });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr, void* value) {
  return on_device([&] {
    Usage& usage = usage_of(memPool);
    if (attr == cudaMemPoolAttrReleaseThreshold) {
      usage.release_threshold = *static_cast<std::uint64_t*>(value);
    } else if (attr == cudaMemPoolAttrUsedMemHigh || attr == cudaMemPoolAttrReservedMemHigh) {
      require(*static_cast<std::uint64_t*>(value) == 0, "a pool's high mark can only be set to 0");
      (attr == cudaMemPoolAttrUsedMemHigh ? usage.pool_used_high : usage.pool_reserved_high) = 0;
    } else {
      require(attr >= cudaMemPoolReuseFollowEventDependencies &&
                  attr <= cudaMemPoolReuseAllowInternalDependencies,
              "pool attribute {} cannot be set", static_cast<int>(attr));
    }
    return cudaSuccess;
  });
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr, void* value) {
  return on_device([&] {
    const Usage& usage = usage_of(memPool);
    const std::map<cudaMemPoolAttr, std::uint64_t> values{
        {cudaMemPoolAttrReleaseThreshold, usage.release_threshold},
        {cudaMemPoolAttrUsedMemCurrent, usage.pool_used},
        {cudaMemPoolAttrUsedMemHigh, usage.pool_used_high},
        {cudaMemPoolAttrReservedMemCurrent, usage.pool_reserved},
        {cudaMemPoolAttrReservedMemHigh, usage.pool_reserved_high}};
    require(values.contains(attr), "pool attribute {} is not emulated", static_cast<int>(attr));
    *static_cast<std::uint64_t*>(value) = values.at(attr);
    return cudaSuccess;
  });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, std::size_t minBytesToKeep) {
  return on_device([&] {
    usage_of(memPool).trim_pool(minBytesToKeep);
    return cudaSuccess;
  });
}
