#pragma once

// The arithmetic of floating-point formats, written once for host and device. It is free of
// branches, so that loops over it vectorize.

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SHARDPRESS_HOST_DEVICE __host__ __device__
#else
#define SHARDPRESS_HOST_DEVICE
#endif

namespace shardpress {

SHARDPRESS_HOST_DEVICE inline std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

SHARDPRESS_HOST_DEVICE inline float float_from(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

constexpr std::uint32_t kSignBit = 0x80000000U;
constexpr std::uint32_t kExponentBits = 0x7F800000U;

SHARDPRESS_HOST_DEVICE inline float magnitude(float value) {
  return float_from(bits_of(value) & ~kSignBit);
}
SHARDPRESS_HOST_DEVICE inline float larger(float a, float b) { return a > b ? a : b; }
SHARDPRESS_HOST_DEVICE inline float smaller(float a, float b) { return a < b ? a : b; }
/// Clamps to [low, high]. NaN stays NaN, so that an overflow upstream is not hidden.
SHARDPRESS_HOST_DEVICE inline float clamped(float value, float low, float high) {
  return smaller(high, larger(low, value));
}
SHARDPRESS_HOST_DEVICE inline bool is_finite(float value) {
  return (bits_of(value) & kExponentBits) != kExponentBits;
}
SHARDPRESS_HOST_DEVICE inline float power_of_two(int exponent) {
  return float_from(static_cast<std::uint32_t>(exponent + 127) << 23);
}

/// The precision of a small floating-point format, whose subnormals lie below 2^min_exponent.
struct Minifloat {
  int mantissa_bits;
  int min_exponent;

  /// The nearest value of the format, ties to even. Keeps the sign of a value that underflows.
  /// Requires a magnitude below 2^100; the format's own upper limit is the caller's business.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE float round(float value) const {
    const float size = magnitude(value);
    const float binade =
        larger(float_from(bits_of(size) & kExponentBits), power_of_two(min_exponent));
    // Adding this pushes the unwanted bits off the end of a float32.
    const float shifter = binade * power_of_two(23 - mantissa_bits);
    return float_from(bits_of((size + shifter) - shifter) | (bits_of(value) & kSignBit));
  }

  /// The exponent and mantissa fields of a non-negative value of the format.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE std::uint32_t fields_of(float size) const {
    const std::uint32_t normal =
        (bits_of(size) - bits_of(power_of_two(min_exponent - 1))) >> (23 - mantissa_bits);
    const float shifter = power_of_two(min_exponent + 23 - mantissa_bits);
    const std::uint32_t subnormal = bits_of(size + shifter) - bits_of(shifter);
    return size < power_of_two(min_exponent) ? subnormal : normal;
  }

  /// The non-negative value that has these exponent and mantissa fields.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE float value_of(std::uint32_t fields) const {
    const float normal =
        float_from((fields << (23 - mantissa_bits)) + bits_of(power_of_two(min_exponent - 1)));
    const float subnormal =
        static_cast<float>(static_cast<int>(fields)) * power_of_two(min_exponent - mantissa_bits);
    return (fields >> mantissa_bits) == 0 ? subnormal : normal;
  }

  friend bool operator==(Minifloat, Minifloat) = default;
};

SHARDPRESS_HOST_DEVICE constexpr Minifloat half_precision() { return {10, -14}; }
SHARDPRESS_HOST_DEVICE constexpr Minifloat e4m3_precision() { return {3, -6}; }
SHARDPRESS_HOST_DEVICE constexpr Minifloat e2m1_precision() { return {1, 0}; }

SHARDPRESS_HOST_DEVICE inline float bf16_to_float(std::uint16_t bits) {
  return float_from(static_cast<std::uint32_t>(bits) << 16);
}

SHARDPRESS_HOST_DEVICE inline float round_to_bf16(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) & 0xFFFF0000U;
  return float_from((bits & ~kSignBit) > kExponentBits ? 0x7FC00000U : rounded);
}

SHARDPRESS_HOST_DEVICE inline std::uint16_t float_to_bf16(float value) {
  return static_cast<std::uint16_t>(bits_of(round_to_bf16(value)) >> 16);
}

SHARDPRESS_HOST_DEVICE inline float f16_to_float(std::uint16_t bits) {
  const std::uint32_t fields = bits & 0x7FFFU;
  const std::uint32_t size = fields >= 0x7C00U ? kExponentBits | (fields << 13)
                                               : bits_of(half_precision().value_of(fields));
  return float_from(size | ((bits & 0x8000U) << 16));
}

/// Rounds to the nearest float16, and overflows to infinity as that format does.
SHARDPRESS_HOST_DEVICE inline float round_to_f16(float value) {
  const float infinity = float_from(kExponentBits | (bits_of(value) & kSignBit));
  return magnitude(value) >= 65520.0F ? infinity : half_precision().round(value);
}

SHARDPRESS_HOST_DEVICE inline std::uint16_t float_to_f16(float value) {
  const float size = magnitude(round_to_f16(value));
  const std::uint32_t special = bits_of(size) > kExponentBits ? 0x7E00U : 0x7C00U;
  const std::uint32_t fields = is_finite(size) ? half_precision().fields_of(size) : special;
  return static_cast<std::uint16_t>(fields | ((bits_of(value) >> 16) & 0x8000U));
}

/// Decodes FP8 E4M3, which has no infinity; its two NaNs are 0x7F and 0xFF.
SHARDPRESS_HOST_DEVICE inline float e4m3_to_float(std::uint8_t bits) {
  const std::uint32_t fields = bits & 0x7FU;
  const std::uint32_t size =
      fields == 0x7FU ? 0x7FC00000U : bits_of(e4m3_precision().value_of(fields));
  return float_from(size | ((bits & 0x80U) << 24));
}

/// Encodes as FP8 E4M3, ties to even, and saturates at 448.
SHARDPRESS_HOST_DEVICE inline std::uint8_t float_to_e4m3(float value) {
  const float size = e4m3_precision().round(smaller(magnitude(value), 448.0F));
  return static_cast<std::uint8_t>(e4m3_precision().fields_of(size) |
                                   ((bits_of(value) >> 24) & 0x80U));
}

/// Decodes FP4 E2M1 from the low four bits. The format has neither infinity nor NaN.
SHARDPRESS_HOST_DEVICE inline float e2m1_to_float(std::uint8_t bits) {
  return float_from(bits_of(e2m1_precision().value_of(bits & 7U)) | ((bits & 8U) << 28));
}

/// Encodes as FP4 E2M1, ties to even, and saturates at 6.
SHARDPRESS_HOST_DEVICE inline std::uint8_t float_to_e2m1(float value) {
  const float size = e2m1_precision().round(smaller(magnitude(value), 6.0F));
  return static_cast<std::uint8_t>(e2m1_precision().fields_of(size) |
                                   ((bits_of(value) >> 28) & 8U));
}

/// Decodes E8M0, which is 2^(bits - 127). Its least value is a subnormal float32.
SHARDPRESS_HOST_DEVICE inline float e8m0_to_float(std::uint8_t bits) {
  return float_from(bits == 0 ? 1U << 22 : static_cast<std::uint32_t>(bits) << 23);
}

/// Encodes as E8M0. Requires a power of two that the format holds.
SHARDPRESS_HOST_DEVICE inline std::uint8_t float_to_e8m0(float value) {
  return static_cast<std::uint8_t>(bits_of(value) >> 23);
}

/// The types in which a model stores its weights and scales.
enum class FloatType { kF32, kBF16, kF16 };

SHARDPRESS_HOST_DEVICE inline float round_to(FloatType type, float value) {
  const float narrow = type == FloatType::kBF16 ? round_to_bf16(value) : round_to_f16(value);
  return type == FloatType::kF32 ? value : narrow;
}

/// The gap between 1 and the next value of the type.
SHARDPRESS_HOST_DEVICE inline float epsilon_of(FloatType type) {
  const int narrow = type == FloatType::kBF16 ? -7 : -10;
  return power_of_two(type == FloatType::kF32 ? -23 : narrow);
}

}  // namespace shardpress
