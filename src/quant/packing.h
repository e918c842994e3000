#pragma once

#include "quant/grid.h"

#include "base/range.h"

namespace shardpress {

/// Codes as one stream of bits in 32-bit words, from the lowest bit. A code may straddle two words.
/// Integers are offset by 2^(bits-1).
struct Packing {
  static constexpr Index kWordBytes = 4;

  int bits;
  bool floating = false;

  [[nodiscard]] static constexpr Packing of(const Grid& grid) { return {grid.bits, grid.floating}; }

  [[nodiscard]] constexpr Index words(Index codes) const { return ceil_div(codes * bits, 32); }

  /// A code's bits in the stream.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE std::uint8_t field(std::uint8_t code) const {
    return static_cast<std::uint8_t>((code + offset()) & mask());
  }

  /// One word of the stream of `code_at(0)` to `code_at(count - 1)`. Spare bits are 0.
  template <class CodeAt>
  [[nodiscard]] SHARDPRESS_HOST_DEVICE std::uint32_t word(Index index, Index count,
                                                          const CodeAt& code_at) const {
    Index position = index * 32 / bits;
    std::uint32_t result = 0;
    for (int shift = static_cast<int>(position * bits - index * 32); shift < 32 && position < count;
         shift += bits, ++position) {
      const std::uint32_t own = field(code_at(position));
      result |= shift < 0 ? own >> -shift : own << shift;
    }
    return result;
  }

  /// Unpacks the code at `position` from the words, as `Grid::to_byte` gives it.
  template <class WordAt>
  [[nodiscard]] std::uint8_t code(Index position, const WordAt& word_at) const {
    const Index index = position * bits / 32;
    const int shift = static_cast<int>(position * bits % 32);
    std::uint32_t own = word_at(index) >> shift;
    if (shift + bits > 32) own |= word_at(index + 1) << (32 - shift);
    return static_cast<std::uint8_t>((own & mask()) - offset());
  }

 private:
  [[nodiscard]] constexpr std::uint32_t mask() const { return (1U << bits) - 1; }
  [[nodiscard]] constexpr std::uint32_t offset() const { return floating ? 0 : 1U << (bits - 1); }
};

}  // namespace shardpress
