#pragma once

// What nvcc provides to a .cu file, for the host's compiler. `shardpress_emulate` includes it
// first. NOLINTBEGIN(bugprone-reserved-identifier)

#define SHARDPRESS_EMULATED_GPU
#define __shared__ thread_local
#define __launch_bounds__(...)

#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#include "emulation/kernel/launch.h"
#include "emulation/kernel/ptx.h"

static constexpr const uint3& threadIdx = emulation::builtins.thread_index;
static constexpr const uint3& blockIdx = emulation::builtins.block_index;
static constexpr const dim3& blockDim = emulation::builtins.block_size;
static constexpr const dim3& gridDim = emulation::builtins.grid_size;
// `warpSize` is not a constant expression under nvcc either.
inline int warpSize = emulation::kWarpSize;

namespace emulation {

[[gnu::visibility("hidden")]] inline thread_local char shared_anchor;

template <class... Parameters>
class TypedCall final : public KernelCall {
 public:
  explicit TypedCall(void (*kernel)(Parameters...), Parameters... values)
      : arguments(values...), kernel_(kernel) {}

  void run_thread() const override { std::apply(kernel_, arguments); }

  std::tuple<Parameters...> arguments;

 private:
  void (*kernel_)(Parameters...);
};

template <class T>
Argument argument_of(T& value) {
  static_assert(std::is_trivially_copyable_v<T>, "a kernel's arguments are copied as bytes");
#if __has_builtin(__builtin_clear_padding)
  // GCC 12 misses padding in a long array of structs.
  if constexpr (requires { value.functors; }) {
    for (auto& functor : value.functors) __builtin_clear_padding(&functor);
  } else {
    __builtin_clear_padding(&value);
  }
#endif
  return {static_cast<const void*>(&value), sizeof(T), alignof(T)};  // NOLINT(*-sizeof-expression)
}

template <class T>
T shuffle(unsigned mask, T value, int source, Site site) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4 && sizeof(T) <= 8);
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange_in_warp(mask, bits, source, site);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T, class... Choices>
concept OneOf = (std::is_same_v<T, Choices> || ...);

}  // namespace emulation

// The toolkit's template forgets the arguments' types, which the host needs to make the call.
#define cudaLaunchKernelEx emulatedLaunchKernelEx

template <class... Parameters, class... Values>
cudaError_t emulatedLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                                   Values&&... values) {
  auto* typed = new emulation::TypedCall<Parameters...>(kernel, std::forward<Values>(values)...);
  const std::shared_ptr<const emulation::KernelCall> call(
      static_cast<emulation::KernelCall*>(typed));
  const emulation::KernelCode code{reinterpret_cast<const void*>(kernel), &typeid(*kernel),
                                   &emulation::shared_anchor};
  return std::apply(
      [&](Parameters&... arguments) {
        return emulation::launch(*config, code, call, {emulation::argument_of(arguments)...});
      },
      typed->arguments);
}

template <class... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)(Parameters...)) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}

inline void __syncthreads(emulation::Site site = {}) { emulation::wait_for_block(site); }

inline void __syncwarp(unsigned mask = ~0U, emulation::Site site = {}) {
  emulation::wait_for_warp(mask, site);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = emulation::kWarpSize,
              emulation::Site site = {}) {
  const int first = emulation::lane_in_warp() & -width;
  return emulation::shuffle(mask, value, first + (source & (width - 1)), site);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = emulation::kWarpSize,
                  emulation::Site site = {}) {
  const int lane = emulation::lane_in_warp();
  const int source = lane ^ (lane_mask & (emulation::kWarpSize - 1));
  return emulation::shuffle(mask, value, source < (lane & -width) + width ? source : lane, site);
}

// No atomics on floats, whose sums would depend on the order of the threads.
template <emulation::OneOf<int, unsigned, unsigned long long> T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  using Bits = std::make_unsigned_t<T>;
  return std::exchange(*address, static_cast<T>(static_cast<Bits>(*address) + value));
}

template <emulation::OneOf<int, unsigned, long long, unsigned long long> T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  const T old = *address;
  *address = old < value ? value : old;
  return old;
}

// NOLINTEND(bugprone-reserved-identifier)
