#pragma once

// Kernels that turn weights and their codes into the bytes of a file.

#include "device/kernels/lanes.h"
#include "quant/block_codec.h"
#include "quant/packing.h"

namespace shardpress {

/// Packs each row of codes into words.
struct PackCodes {
  const std::uint8_t* codes;
  Index rows;
  Index columns;
  Packing packing;
  /// [rows, packing.words(columns)]
  std::uint32_t* words;

  [[nodiscard]] Extent extent() const { return {rows, packing.words(columns)}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index first, int lanes) const {
    const std::uint8_t* own = codes + row * columns;
    std::uint32_t* row_words = words + row * packing.words(columns);
    // The usual widths fill bytes, in loops that vectorize.
    if (packing.bits % 4 == 0 && columns * packing.bits % 32 == 0) {
      const Index count = lanes * Packing::kWordBytes;
      auto* bytes = reinterpret_cast<std::uint8_t*>(row_words + first);
      own += first * 32 / packing.bits;
      if (packing.bits == 8) {
        for (Index i = 0; i < count; ++i) bytes[i] = packing.field(own[i]);
      } else {
        for (Index i = 0; i < count; ++i)
          bytes[i] = packing.field(own[2 * i]) | packing.field(own[2 * i + 1]) << 4;
      }
      return;
    }
    for (Index index = first; index < first + lanes; ++index) {
      row_words[index] = packing.word(index, columns, [own](Index column) { return own[column]; });
    }
  }
};

/// Packs 4-bit codes into bytes, with an even row in the low halves and the next in the high ones.
struct PackRowPairs {
  const std::uint8_t* codes;
  Index pairs;
  Index columns;
  /// [pairs, columns]
  std::uint8_t* bytes;

  [[nodiscard]] Extent extent() const { return {pairs, columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index pair, Index first, int lanes) const {
    const std::uint8_t* even = codes + 2 * pair * columns + first;
    std::uint8_t* packed = bytes + pair * columns + first;
    SHARDPRESS_EACH_LANE(l, lanes) {
      packed[l] = static_cast<std::uint8_t>((even[l] & 15) | even[columns + l] << 4);
    }
  }
};

/// Packs zero points into words that run down the rows.
struct PackZeroPoints {
  /// [rows, groups]
  const Affine* affines;
  Index rows;
  Index groups;
  Grid grid;
  /// [words for the rows, groups]
  std::uint32_t* words;

  [[nodiscard]] Extent extent() const { return {Packing::of(grid).words(rows), groups}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index index, Index first, int lanes) const {
    for (Index group = first; group < first + lanes; ++group) {
      words[index * groups + group] = Packing::of(grid).word(index, rows, [&](Index row) {
        return grid.to_byte(affines[row * groups + group].zero_point);
      });
    }
  }
};

/// Packs codes and their scales into GGUF's blocks.
struct PackBlocks {
  const std::uint8_t* codes;
  const Affine* affines;
  const Affine* units;
  Index blocks;
  BlockCodec codec;
  std::uint8_t* output;

  [[nodiscard]] Extent extent() const { return {1, blocks}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index first, int lanes) const {
    const int groups = codec.scaling.groups;
    for (Index block = first; block < first + lanes; ++block) {
      codec.pack(codes + block * codec.weights(), affines + block * groups,
                 groups > 1 ? units[block] : Affine{0, 0}, output + block * codec.bytes);
    }
  }
};

/// Stores floats in `type`.
struct StoreFloats {
  const float* values;
  Index count;
  FloatType type;
  std::byte* output;

  [[nodiscard]] Extent extent() const { return {1, count}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index first, int lanes) const {
    const float* x = values + first;
    if (type == FloatType::kF32) {
      float* y = reinterpret_cast<float*>(output) + first;
      SHARDPRESS_EACH_LANE(l, lanes) { y[l] = x[l]; }
      return;
    }
    std::uint16_t* y = reinterpret_cast<std::uint16_t*>(output) + first;
    if (type == FloatType::kBF16) {
      SHARDPRESS_EACH_LANE(l, lanes) { y[l] = float_to_bf16(x[l]); }
    } else {
      SHARDPRESS_EACH_LANE(l, lanes) { y[l] = float_to_f16(x[l]); }
    }
  }
};

/// Stores the scales of rows of affines, as `kind` says.
struct StoreScales {
  const Affine* affines;
  Index rows;
  Index groups;
  /// Affines from one row to the next.
  Index stride;
  ScaleKind kind;
  FloatType type;
  /// See `Grid::to_local`.
  float to_local;
  /// [rows, groups]
  std::byte* output;

  [[nodiscard]] Extent extent() const { return {rows, groups}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index first, int lanes) const {
    for (Index group = first; group < first + lanes; ++group) {
      const float scale = affines[row * stride + group].scale;
      const Index i = row * groups + group;
      if (kind != ScaleKind::kFloat) {
        // The product is far nearer to the E4M3 value that the scale was made of than to any other.
        output[i] = std::byte{kind == ScaleKind::kE4M3 ? float_to_e4m3(scale * to_local)
                                                       : float_to_e8m0(scale)};
      } else if (type == FloatType::kF32) {
        reinterpret_cast<float*>(output)[i] = scale;
      } else {
        reinterpret_cast<std::uint16_t*>(output)[i] =
            type == FloatType::kBF16 ? float_to_bf16(scale) : float_to_f16(scale);
      }
    }
  }
};

}  // namespace shardpress
