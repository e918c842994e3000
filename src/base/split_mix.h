#pragma once

#include <cstdint>

#include "base/float_bits.h"

namespace shardpress {

/// Output number `position` of the SplitMix64 generator. Distinct positions give distinct values,
/// since every step can be inverted.
SHARDPRESS_HOST_DEVICE constexpr std::uint64_t split_mix(std::uint64_t seed,
                                                         std::uint64_t position) {
  std::uint64_t value = seed + (position + 1) * 0x9E3779B97F4A7C15U;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9U;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EBU;
  return value ^ (value >> 31);
}

}  // namespace shardpress
