#include "quant/scheme.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

namespace shardpress {
namespace {

using enum Granularity;

constexpr WeightFormat integers(int bits) { return {integer_grid(bits), kGroup, 128}; }
constexpr InputFormat per_token(Grid grid) { return {grid, true}; }
constexpr InputFormat grouped_like(WeightFormat weights) {
  return {weights.grid, true, weights.group_size, weights.scales};
}

constexpr WeightFormat kFp8Blocks{fp8_grid(), kBlock, 128, true, ScaleKind::kFloat, 128};
constexpr WeightFormat kNvfp4{fp4_grid(), kGroup, 16, true, ScaleKind::kE4M3};
constexpr WeightFormat kMxfp4{fp4_grid(), kGroup, 32, true, ScaleKind::kPowerOfTwo};
constexpr WeightFormat kMxfp8{fp8_grid(), kGroup, 32, true, ScaleKind::kPowerOfTwo};

constexpr std::array kSchemes{
    Scheme{"W4A16", integers(4)},
    Scheme{"W4A16_ASYM", {integer_grid(4), kGroup, 128, false}},
    Scheme{"W8A16", integers(8)},
    Scheme{"W2A16", integers(2)},
    Scheme{"W3A16", integers(3)},
    Scheme{"W5A16", integers(5)},
    Scheme{"W6A16", integers(6)},
    Scheme{"W7A16", integers(7)},
    Scheme{"W8A8", {integer_grid(8), kChannel}, per_token(integer_grid(8))},
    Scheme{"W4A8", integers(4), per_token(integer_grid(8))},
    Scheme{"W4AFP8", integers(4), per_token(fp8_grid())},
    Scheme{"FP8_DYNAMIC", {fp8_grid(), kChannel}, per_token(fp8_grid())},
    Scheme{"FP8", {fp8_grid(), kTensor}, InputFormat{fp8_grid(), false}},
    Scheme{"FP8_BLOCK", kFp8Blocks, grouped_like(kFp8Blocks)},
    Scheme{"NVFP4A16", kNvfp4},
    Scheme{"NVFP4", kNvfp4, grouped_like(kNvfp4)},
    Scheme{"MXFP4A16", kMxfp4},
    Scheme{"MXFP4", kMxfp4, grouped_like(kMxfp4)},
    Scheme{"MXFP8A16", kMxfp8},
    Scheme{"MXFP8", kMxfp8, grouped_like(kMxfp8)},
};

// The other mixes have the names of their base types.
constexpr std::array<std::pair<std::string_view, std::string_view>, 8> kMixBases{
    {{"Q3_K_S", "Q3_K"},
     {"Q3_K_M", "Q3_K"},
     {"Q3_K_L", "Q3_K"},
     {"Q4_K_S", "Q4_K"},
     {"Q4_K_M", "Q4_K"},
     {"Q5_K_S", "Q5_K"},
     {"Q5_K_M", "Q5_K"},
     {"MXFP4_MOE", "MXFP4"}}};

}  // namespace

WeightFormat WeightFormat::of(const BlockCodec& codec) {
  return {.grid = codec.grid,
          .granularity = kGroup,
          .group_size = codec.group_size,
          .symmetric = !codec.has_minimum(),
          .scales = codec.grid.floating ? ScaleKind::kPowerOfTwo : ScaleKind::kHalf,
          .blocks = &codec};
}

std::optional<Scheme> gguf_scheme_named(std::string_view name) {
  for (const auto& [mix, base] : kMixBases) {
    if (mix == name) return Scheme{mix, WeightFormat::of(*block_codec_named(base))};
  }
  const BlockCodec* codec = block_codec_named(name);
  if (codec == nullptr) return std::nullopt;
  return Scheme{codec->name, WeightFormat::of(*codec)};
}

std::string WeightFormat::describe() const {
  if (blocks != nullptr) return blocks->name;
  const char* family = grid.floating ? "fp" : "int";
  if (scales != ScaleKind::kFloat) family = scales == ScaleKind::kE4M3 ? "nvfp" : "mxfp";
  std::string sharing = granularity == kTensor ? "per tensor" : "per row";
  if (granularity == kGroup) sharing = fmt::format("groups of {}", group_size);
  if (granularity == kBlock) sharing = fmt::format("blocks of {}x{}", block_rows, group_size);
  return fmt::format("{}{}{}, {}", symmetric ? "" : "asymmetric ", family, grid.bits, sharing);
}

std::span<const Scheme> schemes() { return kSchemes; }

const Scheme& scheme_named(std::string_view name) {
  const auto* found = std::ranges::find(kSchemes, name, &Scheme::name);
  if (found == kSchemes.end()) throw std::logic_error("no scheme is named " + std::string(name));
  return *found;
}

}  // namespace shardpress
