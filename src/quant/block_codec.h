#pragma once

// GGUF's quantized types. A row is a run of blocks, each of which holds its own scales and codes.

#include <span>
#include <string_view>

#include "base/range.h"
#include "quant/grid.h"

namespace shardpress {

/// The scales that a block can store. With one group, they are float16. With several, they are
/// whole multiples of the block's *unit*, which is float16. Minima are stored likewise.
struct BlockScaling {
  /// 0 for weights that are not in blocks.
  int groups = 0;
  /// The largest multiple.
  float most = 0;

  /// The affine that spans a group from `low <= 0` to `high >= 0`. On a grid that is longer below
  /// zero, the scale's sign puts the largest weight there.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE static Affine ideal(const Grid& grid, float low,
                                                           float high) {
    if (grid.levels == Levels::kAboveMinimum) return {(high - low) / grid.max, -low};
    const float scale = larger(high, -low) / -grid.min;
    return {high > -low && grid.max < -grid.min ? -scale : scale, 0};
  }

  /// The unit for groups whose ideal affines have at most these magnitudes.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Affine unit_for(Affine largest) const {
    return {not_below(largest.scale / most), not_below(largest.zero_point / most)};
  }

  /// The nearest affine that can be stored. Its scale is never 0, which could not divide.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Affine storable(Affine wanted, Affine unit) const {
    const float size = magnitude(wanted.scale);
    const Affine stored = groups == 1 ? Affine{larger(kLeastHalf, round_to_f16(size)),
                                               round_to_f16(wanted.zero_point)}
                                      : Affine{multiple(size, unit.scale, 1),
                                               multiple(wanted.zero_point, unit.zero_point, 0)};
    return {wanted.scale < 0 ? -stored.scale : stored.scale, stored.zero_point};
  }

 private:
  static constexpr float kLeastHalf = 0x1p-24F;

  // Units are often subnormal, where rounding down would clip the largest group by much.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE static float not_below(float size) {
    return round_to_f16(larger(kLeastHalf, size + 0.5F * kLeastHalf));
  }
  [[nodiscard]] SHARDPRESS_HOST_DEVICE float multiple(float size, float unit, float least) const {
    return Minifloat{7, 7}.round(clamped(size / unit, least, most)) * unit;
  }
};

/// Where a block keeps some bits of each of its numbers. `run` neighbours lie in as many bytes, and
/// the next runs fill the higher bits of the same bytes.
struct BitPlane {
  int offset = 0;
  /// 0 if there is no such plane.
  int bits = 0;
  int run = 1;

  /// Calls `visit(byte, shift, number)` for each of `count` numbers.
  template <class Visit>
  SHARDPRESS_HOST_DEVICE void for_each(int count, const Visit& visit) const {
    for (int first = 0, byte = offset; bits > 0 && first < count; byte += run) {
      for (int shift = 0; shift < 8; shift += bits, first += run) {
        for (int i = 0; i < run; ++i) visit(byte + i, shift, first + i);
      }
    }
  }
};

/// Numbers that are stored plus `bias`, with their low bits in one plane and the rest in another.
struct PackedNumbers {
  BitPlane low;
  BitPlane high;
  int bias = 0;

  /// Sets their bits in a block that is still zero there.
  template <class NumberAt>
  SHARDPRESS_HOST_DEVICE void pack(int count, const NumberAt& number_at,
                                   std::uint8_t* block) const {
    const auto fill = [&](BitPlane plane, int from) {
      const int mask = (1 << plane.bits) - 1;
      plane.for_each(count, [&](int byte, int shift, int i) {
        block[byte] |= static_cast<std::uint8_t>(((number_at(i) + bias) >> from & mask) << shift);
      });
    };
    fill(low, 0);
    fill(high, low.bits);
  }
  /// Gives each number in two's complement.
  void unpack(const std::uint8_t* block, std::span<std::uint8_t> numbers) const;
};

struct BlockCodec {
  static constexpr int kMostGroups = 16;

  const char* name;
  /// The tensor type in a GGUF file.
  std::uint32_t id;
  int bytes;
  Grid grid;
  int group_size;
  BlockScaling scaling;
  /// The byte at which the scale or the unit is. The minimum's follows it.
  int scale_at;
  PackedNumbers codes;
  /// Each group's multiple of the unit, and then those of the minima. Q4_K and Q5_K have an order
  /// of their own, from `low.offset` on.
  PackedNumbers multiples;

  [[nodiscard]] constexpr int weights() const { return group_size * scaling.groups; }
  [[nodiscard]] Index row_bytes(Index columns) const { return columns / weights() * bytes; }
  [[nodiscard]] constexpr bool has_minimum() const { return grid.levels == Levels::kAboveMinimum; }
  [[nodiscard]] constexpr bool has_six_bit_pairs() const {
    return scaling.groups > 1 && multiples.low.bits == 0;
  }

  /// Writes one block, from codes as `Grid::to_byte` gives them. A block of one group has no unit.
  SHARDPRESS_HOST_DEVICE void pack(const std::uint8_t* own, const Affine* affines, Affine unit,
                                   std::uint8_t* block) const {
    for (int i = 0; i < bytes; ++i) block[i] = 0;
    const auto code_at = [own](int i) { return int{static_cast<std::int8_t>(own[i])}; };
    if (grid.levels == Levels::kUneven) {
      codes.pack(weights(), [&](int i) { return Iq4Levels::place_of(code_at(i)); }, block);
    } else {
      codes.pack(weights(), code_at, block);
    }
    if (grid.floating) {
      block[scale_at] = float_to_e8m0(affines->scale);
      return;
    }
    const bool is_single = scaling.groups == 1;
    put_half(is_single ? affines->scale : unit.scale, block + scale_at);
    if (has_minimum())
      put_half(is_single ? -affines->zero_point : unit.zero_point, block + scale_at + 2);
    if (!is_single) pack_multiples(affines, unit, block);
  }

  /// The inverse of `pack`. Returns the unit.
  Affine unpack(const std::uint8_t* block, std::uint8_t* own, Affine* affines) const;

 private:
  SHARDPRESS_HOST_DEVICE static void put_half(float value, std::uint8_t* to) {
    const std::uint16_t bits = float_to_f16(value);
    to[0] = static_cast<std::uint8_t>(bits);
    to[1] = static_cast<std::uint8_t>(bits >> 8);
  }

  SHARDPRESS_HOST_DEVICE void pack_multiples(const Affine* affines, Affine unit,
                                             std::uint8_t* block) const {
    const int groups = scaling.groups;
    // The quotients are exact. Another program's unit may be 0.
    const auto multiple_at = [&](int i) {
      const float size = i < groups ? unit.scale : unit.zero_point;
      const float value = i < groups ? affines[i].scale : affines[i - groups].zero_point;
      return size != 0 && is_finite(value) ? static_cast<int>(value / size) : 0;
    };
    if (!has_six_bit_pairs())
      return multiples.pack(has_minimum() ? 2 * groups : groups, multiple_at, block);
    std::uint8_t* to = block + multiples.low.offset;
    for (int i = 0; i < 8; ++i) {
      const int side = i / 4;
      const int early = multiple_at(8 * side + i % 4);
      const int late = multiple_at(8 * side + i % 4 + 4);
      to[i] = static_cast<std::uint8_t>(early | late >> 4 << 6);
      to[8 + i % 4] |= static_cast<std::uint8_t>((late & 15) << 4 * side);
    }
  }
};

[[nodiscard]] std::span<const BlockCodec> block_codecs();
/// Null if there is none.
[[nodiscard]] const BlockCodec* block_codec_named(std::string_view name);

}  // namespace shardpress
