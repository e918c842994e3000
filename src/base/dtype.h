#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/float_bits.h"
#include "base/range.h"

namespace shardpress {

using Bytes = std::vector<std::byte>;

/// An element type of a stored tensor, under its safetensors name.
struct DType {
  std::string_view name;
  int bits = 0;

  friend constexpr bool operator==(DType, DType) = default;
};

constexpr DType kF32{"F32", 32};
constexpr DType kBF16{"BF16", 16};
constexpr DType kF16{"F16", 16};
constexpr DType kF8E4M3{"F8_E4M3", 8};
constexpr DType kF8E8M0{"F8_E8M0", 8};
constexpr DType kU8{"U8", 8};
constexpr DType kI8{"I8", 8};
constexpr DType kI32{"I32", 32};
constexpr DType kI64{"I64", 64};

[[nodiscard]] std::optional<DType> dtype_named(std::string_view name);
[[nodiscard]] DType dtype_of(FloatType type);
[[nodiscard]] std::optional<FloatType> float_type_of(DType dtype);

/// The spelling of config.json and job files: "float32", "bfloat16" or "float16".
[[nodiscard]] std::string_view torch_name(FloatType type);
[[nodiscard]] std::optional<FloatType> float_type_named(std::string_view name);
[[nodiscard]] std::vector<std::string> float_type_names();

/// Decodes little-endian values, which need not be aligned.
[[nodiscard]] std::vector<float> widen(std::span<const std::byte> bytes, FloatType type);
/// Encodes values, rounding to nearest with ties to even.
[[nodiscard]] Bytes narrow(std::span<const float> values, FloatType type);

[[nodiscard]] bool all_finite(std::span<const std::byte> bytes, FloatType type);
/// The largest absolute value. Requires finite values.
[[nodiscard]] float largest_magnitude(std::span<const float> values);
/// The position of the first NaN or infinity.
[[nodiscard]] std::optional<Index> first_non_finite(std::span<const float> values);

}  // namespace shardpress
