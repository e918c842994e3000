// Every code and every tie of each grid, against the format's definition.

#include <gtest/gtest.h>

#include <cmath>

#include "quant/packing.h"

namespace shardpress {
namespace {

// The values that are not negative, in the order of their bytes.
std::vector<float> magnitudes_of(const Grid& grid) {
  if (grid == fp4_grid()) return {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  std::vector<float> values;
  for (int byte = 0; byte < 0x7F; ++byte) {
    const auto mantissa = static_cast<float>(byte % 8);
    values.push_back(byte < 8 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, byte / 8 - 10));
  }
  return values;
}

TEST(Codes, FloatsRoundToNearestWithTiesToTheEvenByte) {
  for (const Grid& grid : {fp4_grid(), fp8_grid()}) {
    const std::vector<float> values = magnitudes_of(grid);
    for (const float sign : {1.0F, -1.0F}) {
      const int sign_bit = sign < 0 ? 1 << (grid.bits - 1) : 0;
      const auto byte_for = [&](float size) { return grid.to_byte(grid.nearest(sign * size)); };
      for (int i = 0; i < std::ssize(values); ++i) {
        ASSERT_EQ(byte_for(values[i]), sign_bit + i);
        ASSERT_EQ(bits_of(grid.from_byte(sign_bit + i)), bits_of(sign * values[i]));
        if (i + 1 == std::ssize(values)) break;
        const float tie = (values[i] + values[i + 1]) / 2;
        ASSERT_EQ(byte_for(tie), sign_bit + i + i % 2);
        ASSERT_EQ(byte_for(std::nextafter(tie, 0.0F)), sign_bit + i);
        ASSERT_EQ(byte_for(std::nextafter(tie, 1e9F)), sign_bit + i + 1);
      }
      EXPECT_EQ(byte_for(1e9F), sign_bit + std::ssize(values) - 1);
    }
  }
}

TEST(Codes, IntegersRoundToNearestWithTiesToEven) {
  for (int bits = 2; bits <= 8; ++bits) {
    const Grid grid = integer_grid(bits);
    const int half = 1 << (bits - 1);
    const auto code_for = [&](float value) {
      return grid.from_byte(grid.to_byte(grid.nearest(value)));
    };
    for (int code = -half; code + 1 < half; ++code) {
      const float tie = static_cast<float>(code) + 0.5F;
      ASSERT_EQ(code_for(tie), code + (code & 1));
      ASSERT_EQ(code_for(std::nextafter(tie, -1e9F)), code);
      ASSERT_EQ(code_for(std::nextafter(tie, 1e9F)), code + 1);
    }
    EXPECT_EQ(code_for(-1e9F), -half);
    EXPECT_EQ(code_for(1e9F), half - 1);
  }
}

TEST(Codes, ThreeBitsStraddleWordsAsInCompressedTensors) {
  const std::vector<int> codes{-4, -3, -2, -1, 0, 1, 2, 3, -4, -3, 3, 3};
  const std::vector<std::uint32_t> words{0xC8FAC688, 0x0000000F};
  const Packing packing{3};
  for (Index i = 0; i < 2; ++i) {
    EXPECT_EQ(packing.word(i, 12, [&](Index at) { return static_cast<std::uint8_t>(codes[at]); }),
              words[i]);
  }
  for (Index i = 0; i < 12; ++i) {
    EXPECT_EQ(static_cast<std::int8_t>(packing.code(i, [&](Index at) { return words[at]; })),
              codes[i]);
  }
}

TEST(Codes, PowerOfTwoScalesStepUpAtOneAndThreeQuarters) {
  const auto scale = [](const Grid& grid, float largest) {
    return grid.fit_scale(largest, FloatType::kBF16, ScaleKind::kPowerOfTwo, 1);
  };
  EXPECT_EQ(scale(fp4_grid(), std::nextafter(1.75F, 0.0F)), 0.25F);
  EXPECT_EQ(scale(fp4_grid(), 1.75F), 0.5F);
  EXPECT_EQ(scale(fp8_grid(), 1.5F), 0x1p-8F);
  EXPECT_EQ(scale(fp8_grid(), 0), 0x1p-127F);
}

}  // namespace
}  // namespace shardpress
