#include "base/dtype.h"

#include <algorithm>
#include <array>
#include <bit>

namespace shardpress {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

constexpr std::array<DType, 22> kDTypes{{{"BOOL", 8},
                                         {"F4", 4},
                                         {"F6_E2M3", 6},
                                         {"F6_E3M2", 6},
                                         kU8,
                                         kI8,
                                         {"F8_E5M2", 8},
                                         kF8E4M3,
                                         kF8E8M0,
                                         {"F8_E4M3FNUZ", 8},
                                         {"F8_E5M2FNUZ", 8},
                                         {"I16", 16},
                                         {"U16", 16},
                                         kF16,
                                         kBF16,
                                         kI32,
                                         {"U32", 32},
                                         kF32,
                                         {"C64", 64},
                                         {"F64", 64},
                                         kI64,
                                         {"U64", 64}}};

struct FloatTypeNames {
  FloatType type;
  DType dtype;
  std::string_view torch;
};
constexpr std::array<FloatTypeNames, 3> kFloatTypes{{{FloatType::kF32, kF32, "float32"},
                                                     {FloatType::kBF16, kBF16, "bfloat16"},
                                                     {FloatType::kF16, kF16, "float16"}}};

const FloatTypeNames& names_of(FloatType type) {
  return *std::ranges::find(kFloatTypes, type, &FloatTypeNames::type);
}

template <class From, class To, class Convert>
void convert_all(const void* from, void* to, std::size_t count, const Convert& convert) {
  for (std::size_t i = 0; i < count; ++i) {
    From value{};
    std::memcpy(&value, static_cast<const std::byte*>(from) + i * sizeof(From), sizeof(From));
    const To result = convert(value);
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(To), &result, sizeof(To));
  }
}

}  // namespace

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kDTypes, name, &DType::name);
  return found == kDTypes.end() ? std::nullopt : std::optional(*found);
}

DType dtype_of(FloatType type) { return names_of(type).dtype; }

std::optional<FloatType> float_type_of(DType dtype) {
  const auto* found = std::ranges::find(kFloatTypes, dtype, &FloatTypeNames::dtype);
  return found == kFloatTypes.end() ? std::nullopt : std::optional(found->type);
}

std::string_view torch_name(FloatType type) { return names_of(type).torch; }

std::vector<std::string> float_type_names() {
  std::vector<std::string> names;
  names.reserve(kFloatTypes.size());
  for (const FloatTypeNames& each : kFloatTypes) names.emplace_back(each.torch);
  return names;
}

std::optional<FloatType> float_type_named(std::string_view name) {
  const auto* found = std::ranges::find(kFloatTypes, name, &FloatTypeNames::torch);
  return found == kFloatTypes.end() ? std::nullopt : std::optional(found->type);
}

std::vector<float> widen(std::span<const std::byte> bytes, FloatType type) {
  std::vector<float> values(bytes.size() * 8 / dtype_of(type).bits);
  if (type == FloatType::kF32) {
    convert_all<float, float>(bytes.data(), values.data(), values.size(), std::identity{});
  } else if (type == FloatType::kBF16) {
    convert_all<std::uint16_t, float>(bytes.data(), values.data(), values.size(),
                                      [](std::uint16_t bits) { return bf16_to_float(bits); });
  } else {
    convert_all<std::uint16_t, float>(bytes.data(), values.data(), values.size(),
                                      [](std::uint16_t bits) { return f16_to_float(bits); });
  }
  return values;
}

Bytes narrow(std::span<const float> values, FloatType type) {
  Bytes bytes(values.size() * dtype_of(type).bits / 8);
  if (type == FloatType::kF32) {
    convert_all<float, float>(values.data(), bytes.data(), values.size(), std::identity{});
  } else if (type == FloatType::kBF16) {
    convert_all<float, std::uint16_t>(values.data(), bytes.data(), values.size(),
                                      [](float value) { return float_to_bf16(value); });
  } else {
    convert_all<float, std::uint16_t>(values.data(), bytes.data(), values.size(),
                                      [](float value) { return float_to_f16(value); });
  }
  return bytes;
}

bool all_finite(std::span<const std::byte> bytes, FloatType type) {
  if (type == FloatType::kF32) return !first_non_finite(widen(bytes, type));
  const std::uint16_t exponent = type == FloatType::kBF16 ? 0x7F80 : 0x7C00;
  std::uint16_t found = 0;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof found) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, bytes.data() + at, sizeof bits);
    found |= (bits & exponent) == exponent ? 1 : 0;
  }
  return found == 0;
}

float largest_magnitude(std::span<const float> values) {
  std::int32_t bits = 0;  // Bits order as magnitudes do, and integer maxima vectorize.
  for (const float value : values)
    bits = std::max(bits, static_cast<std::int32_t>(bits_of(magnitude(value))));
  return float_from(bits);
}

std::optional<Index> first_non_finite(std::span<const float> values) {
  // A loop with no early exit vectorizes; the search runs only on a damaged tensor.
  int found = 0;
  for (const float value : values) found |= is_finite(value) ? 0 : 1;
  if (found == 0) return std::nullopt;
  return std::ranges::find_if_not(values, is_finite) - values.begin();
}

}  // namespace shardpress
