#pragma once

// Kernels that quantize weights, which are [outputs, inputs].

#include "device/kernels/teams.h"
#include "quant/block_codec.h"

namespace shardpress {

/// The minimum and maximum of a group of weights, widened to include zero.
struct Span {
  float low;
  float high;

  [[nodiscard]] SHARDPRESS_HOST_DEVICE float largest() const {
    return larger(magnitude(high), magnitude(low));
  }
};

struct MeasureGroups {
  Matrix weights;
  Index group_size;
  /// [rows, groups]
  Span* spans;

  [[nodiscard]] constexpr Index groups() const { return ceil_div(weights.columns, group_size); }
  [[nodiscard]] Extent extent() const { return {weights.rows, groups()}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index first, int lanes) const {
    for (Index group = first; group < first + lanes; ++group) {
      const float* w = weights.at(row, group * group_size);
      const Index left = weights.columns - group * group_size;
      const Index size = left < group_size ? left : group_size;
      // Non-negative floats order as their bits do, and integer maxima vectorize.
      std::int32_t below = 0;
      std::int32_t above = 0;
      for (Index i = 0; i < size; ++i) {
        const auto up = static_cast<std::int32_t>(bits_of(w[i]));
        const auto down = static_cast<std::int32_t>(bits_of(w[i]) ^ kSignBit);
        above = up > above ? up : above;
        below = down > below ? down : below;
      }
      spans[row * groups() + group] = {-float_from(below), float_from(above)};
    }
  }
};

/// Raises `*largest` to the bits of the largest magnitude in any span. The bits are an integer,
/// which ranks can all-reduce exactly.
struct FindLargest {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  const Span* spans;
  Index count;
  Index* largest;

  [[nodiscard]] static Extent extent() { return {1, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Team team) const {
    float found = 0;
    for (Index i = team.member(); i < count; i += Team::kSize) {
      found = larger(spans[i].largest(), found);
    }
    const Index bits = bits_of(team.max(found));
    if (team.member() == 0 && bits > *largest) *largest = bits;
  }
};

/// For block scales: the bits of the largest magnitude in this rank's part of each block, or 0.
struct FindBlockLargest {
  /// [rows, groups]
  const Span* spans;
  /// This rank's rows within the whole matrix.
  Range rows;
  Index groups;
  Index block_rows;
  /// The number of blocks down the whole matrix.
  Index blocks;
  /// [blocks, groups]
  Index* largest;

  [[nodiscard]] Extent extent() const { return {blocks, groups}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index block, Index first, int lanes) const {
    const Index top = block * block_rows > rows.begin ? block * block_rows : rows.begin;
    const Index end = (block + 1) * block_rows < rows.end ? (block + 1) * block_rows : rows.end;
    for (Index group = first; group < first + lanes; ++group) {
      float found = 0;
      for (Index row = top; row < end; ++row) {
        found = larger(spans[(row - rows.begin) * groups + group].largest(), found);
      }
      largest[block * groups + group] = bits_of(found);
    }
  }
};

/// Widens each span to its block's largest magnitude, from bits as `FindBlockLargest` writes them.
struct WidenSpans {
  const Index* largest;
  Range rows;
  Index groups;
  Index block_rows;
  Span* spans;

  [[nodiscard]] Extent extent() const { return {rows.size(), groups}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index first, int lanes) const {
    const Index* block = largest + (rows.begin + row) / block_rows * groups;
    for (Index group = first; group < first + lanes; ++group) {
      const float size = float_from(static_cast<std::uint32_t>(block[group]));
      spans[row * groups + group] = {-size, size};
    }
  }
};

/// Gives each span its min-max scale and zero point.
struct FitAffines {
  const Span* spans;
  Index count;
  Grid grid;
  bool symmetric;
  FloatType type;
  ScaleKind kind;
  float global_scale;
  Affine* affines;

  [[nodiscard]] Extent extent() const { return {1, count}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index first, int lanes) const {
    for (Index i = first; i < first + lanes; ++i) {
      const Span span = spans[i];
      affines[i] = symmetric ? Affine{grid.fit_scale(span.largest(), type, kind, global_scale), 0}
                             : grid.fit_asymmetric(span.low, span.high, type);
    }
  }
};

/// Gives each block its unit, and each of its spans the min-max affine that the block can store.
struct FitBlocks {
  const Span* spans;
  Index blocks;
  Grid grid;
  BlockScaling scaling;
  Affine* affines;
  /// Not written for blocks of one group.
  Affine* units;

  [[nodiscard]] Extent extent() const { return {1, blocks}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index first, int lanes) const {
    for (Index block = first; block < first + lanes; ++block) {
      const Span* own = spans + block * scaling.groups;
      Affine* fitted = affines + block * scaling.groups;
      Affine largest{0, 0};
      for (int i = 0; i < scaling.groups; ++i) {
        fitted[i] = BlockScaling::ideal(grid, own[i].low, own[i].high);
        largest = {larger(largest.scale, magnitude(fitted[i].scale)),
                   larger(largest.zero_point, fitted[i].zero_point)};
      }
      Affine unit{0, 0};
      if (scaling.groups > 1) unit = units[block] = scaling.unit_for(largest);
      for (int i = 0; i < scaling.groups; ++i) fitted[i] = scaling.storable(fitted[i], unit);
    }
  }
};

/// Quantizes each weight to its nearest code, and replaces the weight by its dequantized value.
struct RoundToGrid {
  Matrix weights;
  Index group_size;
  const Affine* affines;
  Grid grid;
  FloatType type;
  /// The precision in which a code is chosen.
  FloatType steps;
  std::uint8_t* codes;

  [[nodiscard]] constexpr Index groups() const { return ceil_div(weights.columns, group_size); }
  [[nodiscard]] Extent extent() const { return {weights.rows * groups(), group_size}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index group, Index first, int lanes) const {
    const Index row = group / groups();
    const Index column = group % groups() * group_size + first;
    if (column >= weights.columns) return;  // A last block may be short.
    if (column + lanes > weights.columns) lanes = static_cast<int>(weights.columns - column);
    float* w = weights.at(row, column);
    std::uint8_t* bytes = codes + row * weights.columns + column;
    const Affine affine = affines[group];
    Strip code;
    with_constant(grid.decoding(steps), [&](Decoding known) {
      SHARDPRESS_EACH_LANE(l, lanes) { code[l] = grid.encode(w[l], affine, known); }
    });
    with_constant(grid.decoding(type), [&](Decoding known) {
      SHARDPRESS_EACH_LANE(l, lanes) { w[l] = decode(code[l], affine, known); }
    });
    if (!grid.floating) {
      SHARDPRESS_EACH_LANE(l, lanes) { bytes[l] = grid.integer_byte(code[l]); }
    } else if (grid.bits == 4) {
      SHARDPRESS_EACH_LANE(l, lanes) { bytes[l] = float_to_e2m1(code[l]); }
    } else {
      SHARDPRESS_EACH_LANE(l, lanes) { bytes[l] = float_to_e4m3(code[l]); }
    }
  }
};

}  // namespace shardpress
