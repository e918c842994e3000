#include <gmock/gmock.h>

#include "emulation/checks/child.h"
#include "emulation/checks/gpu.h"

namespace emulation::checks {
namespace {

using testing::ElementsAre;

__global__ void increment(float* values, int index) { values[index] += 1; }

TEST(EmulatedMemory, StartsAsPoison) {
  const Gpu gpu;
  EXPECT_THAT(gpu.download(gpu.allocate<float>(3), 3), testing::Each(testing::IsNan()));
}

TEST(EmulatedMemory, IsClosedToTheHost) {
  const auto read = [](bool planted) {
    const Gpu gpu;
    const volatile int* on_device = gpu.upload<int>({7});
    gpu.wait();
    const int value = planted ? *on_device : gpu.download(const_cast<int*>(on_device), 1)[0];
    EXPECT_EQ(value, 7);
  };
  for (const char* keys : {"1", "0"}) {
    expect_caught("the host touched device memory: byte 0", read,
                  {{"EMULATION_PROTECTION_KEYS", keys}});
  }
}

TEST(EmulatedMemory, CatchesWritesOutOfBounds) {
  // These indices reach the margins on both sides, and the guard pages beyond them.
  for (const int index : {10, -1, 64, -2000}) {
    expect_caught("kernel .* out of bounds.* allocation of 40 bytes", [&](bool planted) {
      const Gpu gpu;
      ok(gpu.launch(increment, 1, 1, gpu.allocate<float>(10), planted ? index : 9));
      gpu.wait();
    });
  }
  expect_caught("a memset's destination is out of bounds", [](bool planted) {
    const Gpu gpu;
    ok(cudaMemsetAsync(gpu.allocate<char>(10) + 1, 0, planted ? 10 : 9, gpu.stream));
  });
}

TEST(EmulatedMemory, CatchesAHostPointerInAKernel) {
  expect_caught("pageable host memory", [](bool planted) {
    const Gpu gpu;
    std::vector<float> values(1);
    ok(gpu.launch(increment, 1, 1, planted ? values.data() : gpu.upload(values), 0));
  });
}

__global__ void copy_four(const float* from, float* to) {
  *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
}

TEST(EmulatedMemory, CatchesAMisalignedLoad) {
  expect_caught("misaligned", [](bool planted) {
    const Gpu gpu;
    auto* values = gpu.allocate<float>(12);
    ok(gpu.launch(copy_four, 1, 1, values + (planted ? 2 : 4), values + 8));
    gpu.wait();
  });
}

TEST(EmulatedMemory, CatchesUseAfterFree) {
  expect_caught("after it was freed", [](bool planted) {
    const Gpu gpu;
    auto* values = gpu.allocate<float>(1);
    if (planted) ok(cudaFreeAsync(values, gpu.stream));
    ok(gpu.launch(increment, 1, 1, values, 0));
    if (!planted) ok(cudaFreeAsync(values, gpu.stream));
    gpu.wait();
  });
}

TEST(EmulatedMemory, LivesInTheOrderOfItsStream) {
  const auto share = [](bool await_allocation, bool await_use) {
    const Gpu owner;
    const Gpu user;
    auto* values = owner.allocate<float>(1);
    if (await_allocation) order(owner.stream, user.stream);
    ok(user.launch(increment, 1, 1, values, 0));
    if (await_use) order(user.stream, owner.stream);
    ok(cudaFreeAsync(values, owner.stream));
    ok(cudaDeviceSynchronize());
  };
  expect_caught("does not wait for stream 1 to allocate",
                [&](bool planted) { share(!planted, true); });
  expect_fault("cudaFreeAsync does not wait for stream 2", [&] { share(true, false); });
}

TEST(EmulatedMemory, CopiesLinesBetweenPitches) {
  const Gpu gpu;
  const std::vector<char> from{1, 2, 3, 4, 5, 6};
  char* to = gpu.allocate<char>(8);
  ok(cudaMemsetAsync(to, 9, 8, gpu.stream));
  ok(cudaMemcpy2DAsync(to, 4, from.data(), 3, 2, 2, cudaMemcpyHostToDevice, gpu.stream));
  EXPECT_THAT(gpu.download(to, 8), ElementsAre(1, 2, 9, 9, 4, 5, 9, 9));
  // Interleaved, but not overlapping.
  ok(cudaMemcpy2DAsync(to + 2, 4, to, 4, 2, 2, cudaMemcpyDeviceToDevice, gpu.stream));
  EXPECT_THAT(gpu.download(to, 8), ElementsAre(1, 2, 1, 2, 4, 5, 4, 5));
  expect_fault("overlap", [&] {
    cudaMemcpy2DAsync(to + 3, 4, to, 4, 2, 2, cudaMemcpyDeviceToDevice, gpu.stream);
  });
  expect_fault("another direction",
               [&] { cudaMemcpyAsync(to, from.data(), 1, cudaMemcpyDeviceToDevice, gpu.stream); });
}

TEST(EmulatedMemory, RunsOutAndKeepsWhatThePoolIsToldTo) {
  expect_clean({{"EMULATION_MEMORY", "1000"}}, [] {
    const auto free_bytes = [] {
      std::size_t free = 0;
      std::size_t total = 0;
      ok(cudaMemGetInfo(&free, &total));
      return free;
    };
    const Gpu gpu;
    cudaMemPool_t pool = nullptr;
    ok(cudaDeviceGetDefaultMemPool(&pool, 0));
    std::uint64_t threshold = 250;
    ok(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));

    char* first = gpu.allocate<char>(600);
    void* second = nullptr;
    EXPECT_EQ(cudaMallocAsync(&second, 401, gpu.stream), cudaErrorMemoryAllocation);
    EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    ok(cudaFreeAsync(first, gpu.stream));
    EXPECT_EQ(free_bytes(), 400);
    gpu.wait();
    EXPECT_EQ(free_bytes(), 750);
    ok(cudaMemPoolTrimTo(pool, 0));
    EXPECT_EQ(free_bytes(), 1000);
    std::uint64_t peak = 0;
    ok(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemHigh, &peak));
    EXPECT_EQ(peak, 600);
  });
}

}  // namespace
}  // namespace emulation::checks
