#pragma once

#include <cstdint>
#include <vector>

#include "data/samples/samples.h"

namespace shardpress {

/// The merges of byte-pair encoding, by token id.
class MergeTable {
 public:
  /// Makes a table with the capacity for `count` merges.
  explicit MergeTable(std::size_t count);

  /// Adds a merge that yields to all earlier ones. It replaces one for the same pair.
  void add(TokenId left, TokenId right, TokenId merged);

  /// Merges neighbours in `ids`, from position `start` on, until no more can be: the earliest merge
  /// first, and then from the left. Takes O(n log n) time.
  void apply(Sample& ids, std::size_t start) const;

 private:
  static constexpr TokenId kNone = -1;

  struct Merge {
    TokenId left = kNone;
    TokenId right = kNone;
    TokenId merged = kNone;
    std::uint32_t rank = 0;
  };

  /// The slot that holds this pair, or else the free one where it belongs.
  [[nodiscard]] std::size_t slot_of(TokenId left, TokenId right) const;

  // A hash table with linear probing. Its size is a power of two, and it is never full.
  std::vector<Merge> slots_;
  std::uint32_t next_rank_ = 0;
};

}  // namespace shardpress
