#include "emulation/kernel/ptx.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "emulation/core/allocation.h"
#include "emulation/core/crash.h"
#include "emulation/core/report.h"

namespace ptx {
namespace {

constexpr std::size_t kRowBytes = 16;

struct Copy {
  void* to;
  /// Null for zeros.
  const void* from;
};

std::vector<Copy>& pending_copies() {
  static std::array<std::vector<Copy>, 1024> by_thread;
  return by_thread.at(emulation::thread_in_block());
}

void require_aligned(const void* address) {
  if (reinterpret_cast<std::uintptr_t>(address) % kRowBytes != 0)
    emulation::fault("kernel {} names a row that is not aligned to 16 bytes",
                     emulation::running_kernel());
}

/// Each lane offers a row of eight 16-bit values. Lanes 8i to 8i + 7 have matrix i.
const auto& offer_row(const void* row, emulation::Site site) {
  require_aligned(row);
  emulation::Offer own{};
  std::memcpy(own.data(), row, kRowBytes);
  return emulation::offer_in_warp(own, site);
}

std::uint32_t value_in(const emulation::Offer& offer, int index) {
  return offer[index / 4] >> (index % 4 * 16) & 0xFFFFU;
}

using Words = std::array<std::uint32_t, 6>;

float dot_of_pairs(std::uint32_t x, std::uint32_t y) {
  constexpr std::uint32_t kHigh = 0xFFFF0000;
  return std::bit_cast<float>(x << 16U) * std::bit_cast<float>(y << 16U) +
         std::bit_cast<float>(x & kHigh) * std::bit_cast<float>(y & kHigh);
}

std::uint32_t nearest_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16U & 1U)) >> 16U;
}

}  // namespace

void copy_async(void* to, const void* from, bool is_real) {
  require_aligned(to);
  require_aligned(from);
  std::memset(to, emulation::kPoison, kRowBytes);
  pending_copies().push_back({to, is_real ? from : nullptr});
}

void await_copies() {
  constexpr std::array<std::byte, kRowBytes> kZeros{};
  for (const auto& [to, from] : pending_copies())
    std::memcpy(to, from != nullptr ? from : kZeros.data(), kRowBytes);
  pending_copies().clear();
}

void load_matrices(std::uint32_t (&to)[4], const void* row, emulation::Site site) {
  const auto& rows = offer_row(row, site);
  const int lane = emulation::lane_in_warp();
  for (int i = 0; i < 4; ++i) {
    const emulation::Offer& own = rows[8 * i + lane / 4];
    to[i] = value_in(own, lane % 4 * 2) | value_in(own, lane % 4 * 2 + 1) << 16U;
  }
}

void load_transposed(std::uint32_t (&to)[4], const void* row, emulation::Site site) {
  const auto& rows = offer_row(row, site);
  const int lane = emulation::lane_in_warp();
  for (int i = 0; i < 4; ++i) {
    const int top = 8 * i + lane % 4 * 2;
    to[i] = value_in(rows[top], lane / 4) | value_in(rows[top + 1], lane / 4) << 16U;
  }
}

// Four neighbouring lanes hold two rows of a, which are 8 apart, and one column of b.
void multiply_add(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1,
                  emulation::Site site) {
  const auto& offers = emulation::offer_in_warp(
      std::bit_cast<emulation::Offer>(Words{a[0], a[1], a[2], a[3], b0, b1}), site);
  const int lane = emulation::lane_in_warp();
  for (int holder = 0; holder < 4; ++holder) {
    const auto rows = std::bit_cast<Words>(offers[lane / 4 * 4 + holder]);
    for (int side = 0; side < 2; ++side) {
      const auto column = std::bit_cast<Words>(offers[(lane % 4 * 2 + side) * 4 + holder]);
      c[side] += dot_of_pairs(rows[0], column[4]) + dot_of_pairs(rows[2], column[5]);
      c[2 + side] += dot_of_pairs(rows[1], column[4]) + dot_of_pairs(rows[3], column[5]);
    }
  }
}

std::uint32_t pack(float low, float high) {
  return nearest_bfloat16(low) | nearest_bfloat16(high) << 16U;
}

float power_of_two(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

}  // namespace ptx
