#pragma once

// The arithmetic of quantization, shared by every back end. Unless a grid has other `ScaleRules`,
// it follows compressed-tensors, which rounds each intermediate result to the model's type.

#include <array>

#include "base/float_bits.h"

namespace shardpress {

/// A stored scale and zero point: a code q stands for (q - zero_point) * scale, or with
/// `Levels::kAboveMinimum` for q * scale - zero_point.
struct Affine {
  float scale;
  float zero_point;
};

/// How scales are stored, which limits the values that they can take.
enum class ScaleKind {
  /// Scales are in the model's type.
  kFloat,
  /// Scales are E8M0 exponents, as in the MX formats.
  kPowerOfTwo,
  /// Scales are E4M3, under a global scale, as in NVFP4.
  kE4M3,
  /// Scales are float16, or whole multiples of one, as `BlockScaling` says.
  kHalf,
};

/// Whose formulas turn a range into a scale.
enum class ScaleRules : std::uint8_t {
  /// A global scale divides.
  kCompressedTensors,
  /// Model Optimizer works in float32 and never clips, and its global scale multiplies.
  kModelOpt,
};

enum class Levels : std::uint8_t {
  kEven,
  /// Codes count up from a minimum that need not be a multiple of the scale.
  kAboveMinimum,
  /// Codes are those of `Iq4Levels`.
  kUneven,
};

/// An ascending list of codes. Its loops are spelled out, so that loops over weights vectorize.
template <int kFirst, int... kRest>
struct LevelTable {
  [[nodiscard]] SHARDPRESS_HOST_DEVICE static float nearest(float value) {
    float level = kFirst;
    int below = kFirst;
    ((level = value > 0.5F * static_cast<float>(below + kRest) ? kRest : level, below = kRest),
     ...);
    return is_finite(value) ? level : value;
  }
  [[nodiscard]] SHARDPRESS_HOST_DEVICE static int place_of(int level) {
    return ((level >= kRest ? 1 : 0) + ...);
  }
  [[nodiscard]] static int at(int place) { return std::array{kFirst, kRest...}.at(place); }
};
using Iq4Levels =
    LevelTable<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

/// What decides the arithmetic from a code to its weight.
struct Decoding {
  FloatType type;
  Levels levels = Levels::kEven;
};

/// Dequantizes a code, to exactly the weight that a loader computes.
SHARDPRESS_HOST_DEVICE inline float decode(float code, Affine affine, Decoding how) {
  return how.levels == Levels::kAboveMinimum
             ? code * affine.scale - affine.zero_point
             : round_to(how.type, (code - affine.zero_point) * affine.scale);
}

/// The values that a code can take. Integers are a minifloat whose values are all subnormal, so
/// one rounding serves every grid.
struct Grid {
  int bits;
  bool floating;
  float min;
  float max;
  Minifloat precision;
  Levels levels = Levels::kEven;
  ScaleRules rules = ScaleRules::kCompressedTensors;

  [[nodiscard]] SHARDPRESS_HOST_DEVICE Decoding decoding(FloatType type) const {
    return {type, levels};
  }

  [[nodiscard]] SHARDPRESS_HOST_DEVICE float nearest(float value) const {
    return precision.round(clamped(value, min, max));
  }

  /// The code of `value`, with each step rounded to the type of `steps`.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE float encode(float value, Affine affine,
                                                    Decoding steps) const {
    if (steps.levels == Levels::kUneven) return Iq4Levels::nearest(value / affine.scale);
    if (steps.levels == Levels::kAboveMinimum)
      return nearest((value + affine.zero_point) / affine.scale);
    // Multiplying by 1 / scale would round twice and move values that sit near a tie.
    return nearest(
        round_to(steps.type, round_to(steps.type, value / affine.scale) + affine.zero_point));
  }

  /// What the nearest code to `value`, chosen in float32, dequantizes to.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE float rounded(float value, Affine affine,
                                                     Decoding how) const {
    return decode(encode(value, affine, {FloatType::kF32, how.levels}), affine, how);
  }

  /// One byte per code: two's complement, E4M3 or E2M1. NaN gives some valid code.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE std::uint8_t to_byte(float code) const {
    const std::uint8_t as_float = bits == 4 ? float_to_e2m1(code) : float_to_e4m3(code);
    return floating ? as_float : integer_byte(code);
  }
  [[nodiscard]] SHARDPRESS_HOST_DEVICE std::uint8_t integer_byte(float code) const {
    return static_cast<std::uint8_t>(static_cast<int>(larger(code, min)));
  }
  [[nodiscard]] SHARDPRESS_HOST_DEVICE float from_byte(std::uint8_t byte) const {
    if (floating) return bits == 4 ? e2m1_to_float(byte) : e4m3_to_float(byte);
    return static_cast<float>(static_cast<std::int8_t>(byte));
  }

  /// The scale that spans magnitudes up to `largest`. For INT4, compressed-tensors divides by 7.5.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Affine fit_symmetric(float largest, FloatType type) const {
    if (rules == ScaleRules::kModelOpt) return {largest / max == 0 ? 1 : largest / max, 0};
    const float scale = round_to(type, largest / ((max - min) / 2));
    return {scale == 0 ? epsilon_of(type) : scale, 0};
  }

  /// The scale that a stored E4M3 scale stands for.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE float under_global(float local, float global) const {
    return rules == ScaleRules::kModelOpt ? local * global : local / global;
  }
  /// What a scale must be multiplied by to give the stored one, up to its last bits.
  [[nodiscard]] float to_local(float global) const {
    return rules == ScaleRules::kModelOpt ? 1 / global : global;
  }

  /// A symmetric scale of any kind for magnitudes up to `largest`. Only `kE4M3` reads `global`.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE float fit_scale(float largest, FloatType type,
                                                       ScaleKind kind, float global) const {
    if (kind == ScaleKind::kFloat) return fit_symmetric(largest, type).scale;
    if (kind == ScaleKind::kE4M3 && rules == ScaleRules::kModelOpt) {
      const float local = largest / (max * global);
      return e4m3_precision().round(local == 0 ? 1 : clamped(local, 0x1p-9F, 448)) * global;
    }
    if (kind == ScaleKind::kE4M3) {
      const float local =
          e4m3_precision().round(smaller(global * round_to(type, largest / max), 448));
      return (local == 0 ? 0.125F : local) / global;
    }
    // The exponent goes up above the grid's largest mantissa, or in compressed-tensors from 1.75
    // on.
    const std::uint32_t carry =
        rules == ScaleRules::kModelOpt ? ~bits_of(max) & 0x7FFFFFU : 0x200000U;
    const int exponent = static_cast<int>((bits_of(largest) + carry) >> 23) -
                         (static_cast<int>(bits_of(max) >> 23) - 127);
    return e8m0_to_float(static_cast<std::uint8_t>(exponent > 0 ? exponent : 0));
  }

  /// The global scale that lets E4M3 scales span magnitudes up to `largest`.
  [[nodiscard]] float fit_global(float largest, FloatType type) const {
    // In float16 it would overflow for the weights of most models.
    const FloatType steps = type == FloatType::kF16 ? FloatType::kF32 : type;
    const float global = rules == ScaleRules::kModelOpt
                             ? largest / (448 * max)
                             : round_to(steps, round_to(steps, 1 / largest) * (448 * max));
    return is_finite(to_local(global)) && global > 0 ? global : 1;
  }

  /// The scale and zero point that span `low <= 0` to `high >= 0`.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Affine fit_asymmetric(float low, float high,
                                                             FloatType type) const {
    const float scale = round_to(type, round_to(type, high - low) / (max - min));
    if (scale == 0) return {epsilon_of(type), 0};
    return {scale, nearest(round_to(type, min - round_to(type, low / scale)))};
  }

  /// Grids are equal if their codes have the same values, whatever their `rules`.
  friend bool operator==(const Grid& a, const Grid& b) {
    return a.bits == b.bits && a.floating == b.floating && a.min == b.min && a.max == b.max &&
           a.precision == b.precision && a.levels == b.levels;
  }
};

/// Requires `2 <= bits <= 8`.
constexpr Grid integer_grid(int bits) {
  const auto half = static_cast<float>(1 << (bits - 1));
  return {.bits = bits, .floating = false, .min = -half, .max = half - 1, .precision = {7, 7}};
}

constexpr Grid fp8_grid() {
  return {.bits = 8, .floating = true, .min = -448, .max = 448, .precision = e4m3_precision()};
}

constexpr Grid fp4_grid() {
  return {.bits = 4, .floating = true, .min = -6, .max = 6, .precision = e2m1_precision()};
}

/// How activations are quantized when a model is served.
struct ActivationQuantizer {
  Grid grid;
  /// 0 asks for scales that are found for each token.
  float static_scale = 0;
  /// The features that share a dynamic scale; 0 for all.
  std::int32_t group_size = 0;
  ScaleKind scales = ScaleKind::kFloat;
  float global_scale = 1;
};

}  // namespace shardpress
