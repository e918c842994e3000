#include "tensors/transpose_bytes.h"

#include <array>
#include <cstdint>
#include <cstring>

namespace shardpress {
namespace {

constexpr Index kSide = kTransposedTile;

template <class Element>
using Tile = std::array<Element, kSide * kSide>;

// A perfect shuffle rotates the bits of each index by one, and compilers vectorize it.
template <class Element>
void shuffle(const Tile<Element>& from, Tile<Element>& to) {
  constexpr Index kHalf = kSide * kSide / 2;
  for (Index i = 0; i < kHalf; ++i) {
    to[2 * i] = from[i];
    to[2 * i + 1] = from[kHalf + i];
  }
}

// Through tiles, each cache line is touched once, whatever the steps.
template <class Element>
void transpose(const std::byte* from, Index from_step, std::byte* to, Index to_step, Index rows,
               Index columns) {
  constexpr Index kWidth = sizeof(Element);
  const auto copy = [](void* target, const void* source, Index count) {
    // A constant size is copied without a call.
    if (count == kSide)
      std::memcpy(target, source, kSide * kWidth);
    else
      std::memcpy(target, source, count * kWidth);
  };
  Tile<Element> a{};
  Tile<Element> b{};
  for_each_piece({0, columns}, kSide, [&](Range across) {
    for_each_piece({0, rows}, kSide, [&](Range down) {
      for (Index i = 0; i < down.size(); ++i)
        copy(&a[i * kSide], from + (down.begin + i) * from_step + across.begin * kWidth,
             across.size());
      static_assert(kSide == 1 << 5, "five shuffles swap a row's bits with a column's");
      shuffle<Element>(a, b);
      shuffle<Element>(b, a);
      shuffle<Element>(a, b);
      shuffle<Element>(b, a);
      shuffle<Element>(a, b);
      for (Index i = 0; i < across.size(); ++i)
        copy(to + (across.begin + i) * to_step + down.begin * kWidth, &b[i * kSide], down.size());
    });
  });
}

}  // namespace

void transpose_bytes(const std::byte* from, Index from_step, std::byte* to, Index to_step,
                     Index rows, Index columns, Index width) {
  const auto of_width = width == 1   ? transpose<std::uint8_t>
                        : width == 2 ? transpose<std::uint16_t>
                        : width == 4 ? transpose<std::uint32_t>
                                     : transpose<std::uint64_t>;
  of_width(from, from_step, to, to_step, rows, columns);
}

}  // namespace shardpress
