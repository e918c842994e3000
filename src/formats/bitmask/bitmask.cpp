#include "formats/bitmask/bitmask.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include "base/remedies.h"

namespace shardpress {
namespace {

using enum BitmaskFormat;

constexpr Index kQuad = 4;
constexpr Index kKeptOfQuad = 2;
// Without an instruction set to count on, std::popcount is a call.
constexpr std::array kBitsSet{0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};

InputError damaged(const SourceTensor& tensor, const std::string& problem) {
  return {tensor.file, fmt::format("tensor '{}' {}", tensor.name, problem), kDamaged};
}

// `Word` is an unsigned integer as wide as an element.
template <class Word>
MaskedRows encode_words(const BitmaskLayout& layout, std::span<const std::byte> dense) {
  // A float is zero whatever its sign; an integer with that bit alone is -128.
  const auto significant = static_cast<Word>(Word(~Word{0}) >> (layout.dtype == kI8 ? 0 : 1));
  const Index columns = layout.columns;
  const Index rows = std::ssize(dense) / (columns * Index{sizeof(Word)});
  const Index row_bytes = ceil_div(columns, 8);
  MaskedRows masked{Bytes(dense.size()), Bytes(rows * row_bytes), std::vector<Index>(rows)};
  Index stored = 0;
  for (Index row = 0; row < rows; ++row) {
    const Index before = stored;
    for_each_piece({0, columns}, kQuad, [&](Range quad) {
      const std::byte* first = &dense[(row * columns + quad.begin) * sizeof(Word)];
      unsigned kept = 0;
      for (Index i = 0; i < quad.size(); ++i) {
        Word word = 0;
        std::memcpy(&word, first + i * sizeof word, sizeof word);
        kept |= unsigned{(word & significant) != 0} << i;
      }
      const int values = kBitsSet[kept];
      masked.zeros += quad.size() - values;
      if (layout.format == kTwoOfFour) {
        if (values > kKeptOfQuad && !masked.crowded) masked.crowded = row * columns + quad.begin;
        for (int have = values; have < kKeptOfQuad; ++have) kept |= kept + 1;
      }
      masked.mask[row * row_bytes + quad.begin / 8] |=
          static_cast<std::byte>(kept << quad.begin % 8);
      for (; kept != 0; kept &= kept - 1) {
        std::memcpy(&masked.values[stored++ * sizeof(Word)],
                    first + std::countr_zero(kept) * sizeof(Word), sizeof(Word));
      }
    });
    masked.counts[row] = stored - before;
  }
  masked.values.resize(stored * sizeof(Word));
  return masked;
}

// Where the values of each of these rows start, and where those of the last end.
std::vector<Index> value_bounds(const BitmaskLayout& layout, const Checkpoint& source, Range rows) {
  const std::optional<TensorSpec> offsets = layout.row_offsets();
  std::vector<Index> bounds;
  if (!offsets) {
    for (Index row = rows.begin; row <= rows.end; ++row) bounds.push_back(row * layout.columns / 2);
    return bounds;
  }
  const Index count = source.tensor(layout.values(0).name).shape[0];
  const SourceTensor& tensor = source.tensor(offsets->name);
  bounds = source.read_as<Index>(tensor, {rows.begin, std::min(rows.end + 1, layout.rows)});
  if (rows.end == layout.rows) bounds.push_back(count);
  if (bounds.front() < 0 || (rows.begin == 0 && bounds.front() != 0) || bounds.back() > count ||
      !std::ranges::is_sorted(bounds)) {
    throw damaged(tensor, fmt::format("does not rise from 0 to {}", count));
  }
  return bounds;
}

}  // namespace

std::string_view name_of(BitmaskFormat format) {
  return format == kTwoOfFour ? "sparse-24-bitmask" : "sparse-bitmask";
}

std::optional<BitmaskFormat> bitmask_format_named(std::string_view name) {
  for (const BitmaskFormat format : {kUnstructured, kTwoOfFour}) {
    if (name == name_of(format)) return format;
  }
  return std::nullopt;
}

bool is_maskable(DType dtype) { return float_type_of(dtype) || dtype == kF8E4M3 || dtype == kI8; }

std::optional<BitmaskFormat> BitmaskLayout::guess(const Checkpoint& source,
                                                  const std::string& module) {
  for (const BitmaskFormat format : {kUnstructured, kTwoOfFour}) {
    const std::vector<std::string> names = BitmaskLayout{format, module}.tensor_names();
    if (std::ranges::all_of(names, [&](const auto& name) { return source.contains(name); })) {
      return format;
    }
  }
  return std::nullopt;
}

BitmaskLayout BitmaskLayout::find(const Checkpoint& source, BitmaskFormat format,
                                  const std::string& module) {
  BitmaskLayout layout{format, module};
  const SourceTensor& shape = source.tensor(layout.shape().name);
  if (shape.dtype != kI64 || shape.bytes() != layout.shape().bytes()) {
    throw damaged(shape, "is not two 64-bit integers");
  }
  const std::vector<Index> extents = source.read_as<Index>(shape, {0, 2});
  const auto is_size = [](Index extent) { return 0 < extent && extent < Index{1} << 28; };
  if (!std::ranges::all_of(extents, is_size) || (format == kTwoOfFour && extents[1] % kQuad != 0)) {
    throw damaged(shape, fmt::format("holds {}, which {} cannot have", format_shape(extents),
                                     name_of(format)));
  }
  const SourceTensor& values = source.tensor(layout.values(0).name);
  if (!is_maskable(values.dtype)) {
    throw damaged(values, fmt::format("has type {}, which is never masked", values.dtype.name));
  }
  layout = {format, module, values.dtype, extents[0], extents[1]};
  const Index count = values.bytes() * 8 / values.dtype.bits;
  for (const auto& spec : {{layout.values(count)}, {layout.mask()}, layout.row_offsets()}) {
    if (spec) source.expect(spec->name, spec->shape, spec->dtype);
  }
  return layout;
}

TensorSpec BitmaskLayout::values(Index count) const {
  return {module + ".compressed", dtype,
          format == kTwoOfFour ? std::vector{rows, columns / 2} : std::vector{count}};
}

TensorSpec BitmaskLayout::mask() const {
  return {module + ".bitmask", kU8, {rows, ceil_div(columns, 8)}};
}

TensorSpec BitmaskLayout::shape() const {
  return {module + ".shape", kI64,
          format == kTwoOfFour ? std::vector<Index>{2, 1} : std::vector<Index>{2}};
}

std::optional<TensorSpec> BitmaskLayout::row_offsets() const {
  if (format == kTwoOfFour) return std::nullopt;
  return TensorSpec{module + ".row_offsets", kI64, {rows}};
}

std::vector<std::string> BitmaskLayout::tensor_names() const {
  std::vector names{mask().name, values(0).name, shape().name};
  if (const auto offsets = row_offsets()) names.push_back(offsets->name);
  return names;
}

MaskedRows BitmaskLayout::encode(std::span<const std::byte> dense) const {
  if (dtype.bits == 8) return encode_words<std::uint8_t>(*this, dense);
  if (dtype.bits == 16) return encode_words<std::uint16_t>(*this, dense);
  return encode_words<std::uint32_t>(*this, dense);
}

Bytes BitmaskLayout::decode(const Checkpoint& source, Range bytes) const {
  if (bytes.empty()) return {};
  const Index width = dtype.bits / 8;
  const Index row_bytes = columns * width;
  const Index mask_bytes = ceil_div(columns, 8);
  const Range wanted{bytes.begin / row_bytes, ceil_div(bytes.end, row_bytes)};
  const std::vector<Index> bounds = value_bounds(*this, source, wanted);
  const SourceTensor& mask_tensor = source.tensor(mask().name);
  const Bytes bits = source.read(mask_tensor, wanted.scaled(mask_bytes));
  const Bytes stored = source.read(source.tensor(values(0).name),
                                   Range{bounds.front(), bounds.back()}.scaled(width));

  Bytes dense(wanted.size() * row_bytes);
  for (Index row = 0; row < wanted.size(); ++row) {
    Index next = bounds[row];
    for (Index byte = 0; byte < mask_bytes; ++byte) {
      for (auto set = std::to_integer<unsigned>(bits[row * mask_bytes + byte]); set != 0;
           set &= set - 1) {
        const Index column = byte * 8 + std::countr_zero(set);
        if (column >= columns) break;
        if (next++ >= bounds[row + 1]) continue;
        std::copy_n(&stored[(next - 1 - bounds.front()) * width], width,
                    &dense[row * row_bytes + column * width]);
      }
    }
    if (next == bounds[row + 1]) continue;
    throw damaged(mask_tensor,
                  fmt::format("marks {} values in row {}, but {} are stored", next - bounds[row],
                              wanted.begin + row, bounds[row + 1] - bounds[row]));
  }
  const Range inside = bytes.shifted(-wanted.begin * row_bytes);
  dense.resize(inside.end);
  dense.erase(dense.begin(), dense.begin() + inside.begin);
  return dense;
}

}  // namespace shardpress
