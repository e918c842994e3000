#include "quant/block_codec.h"

#include <algorithm>
#include <array>

namespace shardpress {

namespace {

constexpr Grid above_minimum(int bits) {
  Grid grid = integer_grid(bits);
  return {bits, false, 0, grid.max - grid.min, grid.precision, Levels::kAboveMinimum};
}

constexpr Grid kIq4Grid{4, false, -127, 113, {7, 7}, Levels::kUneven};
// llama.cpp never writes -128, and its kernels need not take it.
constexpr Grid kQ8Grid{8, false, -127, 127, {7, 7}};

// clang-format off
constexpr std::array kBlockCodecs{
    //         name    id  bytes  grid        group  scaling  scale  codes                           multiples
    BlockCodec{"Q8_0",   8,  34, kQ8Grid,          32, {1},       0,   {{2, 8}}},
    BlockCodec{"Q4_0",   2,  18, integer_grid(4),  32, {1},       0,   {{2, 4, 16}, {}, 8}},
    BlockCodec{"Q4_1",   3,  20, above_minimum(4), 32, {1},       0,   {{4, 4, 16}}},
    BlockCodec{"Q5_0",   6,  22, integer_grid(5),  32, {1},       0,   {{6, 4, 16}, {2, 1}, 16}},
    BlockCodec{"Q5_1",   7,  24, above_minimum(5), 32, {1},       0,   {{8, 4, 16}, {4, 1}}},
    BlockCodec{"IQ4_NL", 20, 18, kIq4Grid,         32, {1},       0,   {{2, 4, 16}}},
    BlockCodec{"MXFP4",  39, 17, fp4_grid(),       32, {1},       0,   {{1, 4, 16}}},
    BlockCodec{"Q2_K",   10, 84, above_minimum(2), 16, {16, 15},  80,  {{16, 2, 32}},                  {{0, 4, 16}}},
    BlockCodec{"Q3_K",   11, 110, integer_grid(3), 16, {16, 31},  108, {{32, 2, 32}, {0, 1, 32}, 4},   {{96, 4, 8}, {104, 2, 4}, 32}},
    BlockCodec{"Q4_K",   12, 144, above_minimum(4), 32, {8, 63},  0,   {{16, 4, 32}},                  {{4}}},
    BlockCodec{"Q5_K",   13, 176, above_minimum(5), 32, {8, 63},  0,   {{48, 4, 32}, {16, 1, 32}},     {{4}}},
    BlockCodec{"Q6_K",   14, 210, integer_grid(6), 16, {16, 127}, 208, {{0, 4, 64}, {128, 2, 32}, 32}, {{192, 8}}},
    BlockCodec{"IQ4_XS", 23, 136, kIq4Grid,        32, {8, 31},   0,   {{8, 4, 16}},                   {{4, 4}, {2, 2}, 32}},
};
// clang-format on

float half_at(const std::uint8_t* bytes) {
  return f16_to_float(static_cast<std::uint16_t>(bytes[0] | bytes[1] << 8));
}

}  // namespace

void PackedNumbers::unpack(const std::uint8_t* block, std::span<std::uint8_t> numbers) const {
  std::ranges::fill(numbers, static_cast<std::uint8_t>(-bias));
  const auto add = [&](BitPlane plane, int from) {
    const int mask = (1 << plane.bits) - 1;
    plane.for_each(static_cast<int>(numbers.size()), [&](int byte, int shift, int i) {
      numbers[i] += (block[byte] >> shift & mask) << from;
    });
  };
  add(low, 0);
  add(high, low.bits);
}

Affine BlockCodec::unpack(const std::uint8_t* block, std::uint8_t* own, Affine* affines) const {
  const std::span numbers(own, weights());
  codes.unpack(block, numbers);
  if (grid.levels == Levels::kUneven) {
    for (std::uint8_t& code : numbers) code = static_cast<std::uint8_t>(Iq4Levels::at(code));
  }
  const Affine unit{grid.floating ? e8m0_to_float(block[scale_at]) : half_at(block + scale_at),
                    has_minimum() ? half_at(block + scale_at + 2) : 0};
  const int groups = scaling.groups;
  if (groups == 1) return *affines = {unit.scale, has_minimum() ? -unit.zero_point : 0};

  std::array<std::uint8_t, std::size_t{2} * kMostGroups> found{};
  if (has_six_bit_pairs()) {
    const std::uint8_t* from = block + multiples.low.offset;
    for (int i = 0; i < 8; ++i) {
      const int side = i / 4;
      found[8 * side + i % 4] = from[i] & 63;
      found[8 * side + i % 4 + 4] = (from[8 + i % 4] >> 4 * side & 15) | from[i] >> 6 << 4;
    }
  } else {
    multiples.unpack(block, std::span(found).first(has_minimum() ? 2 * groups : groups));
  }
  for (int i = 0; i < groups; ++i) {
    affines[i] = {unit.scale * static_cast<float>(static_cast<std::int8_t>(found[i])),
                  unit.zero_point * static_cast<float>(found[groups + i])};
  }
  return unit;
}

std::span<const BlockCodec> block_codecs() { return kBlockCodecs; }

const BlockCodec* block_codec_named(std::string_view name) {
  const auto* found = std::ranges::find(kBlockCodecs, name, &BlockCodec::name);
  return found == kBlockCodecs.end() ? nullptr : found;
}

}  // namespace shardpress
