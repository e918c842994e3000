#pragma once

// The instructions of device/cuda/tensor_cores.cuh, as the PTX manual defines them.

#include <cstdint>

#include "emulation/kernel/grid.h"

namespace ptx {

/// The target holds NaN until the thread awaits its copies.
void copy_async(void* to, const void* from, bool is_real);
void await_copies();

void load_matrices(std::uint32_t (&to)[4], const void* row, emulation::Site site = {});
void load_transposed(std::uint32_t (&to)[4], const void* row, emulation::Site site = {});
void multiply_add(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1,
                  emulation::Site site = {});

[[nodiscard]] std::uint32_t pack(float low, float high);
[[nodiscard]] float power_of_two(float exponent);

}  // namespace ptx
