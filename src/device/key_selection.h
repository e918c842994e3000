#pragma once

#include <cstdint>

#include "device/matrix.h"

namespace shardpress {

/// Which keys an indexer lets each query see: a bit for each *entry*, which is a run of keys or a
/// pooled key. It is a column of 32-bit words for each query, kept in the place of floats.
struct KeySelection {
  static constexpr Index kBitsPerWord = 32;

  /// [sets * words_per_set, tokens]. Without rows, every key is seen.
  Matrix words;
  Index words_per_set = 0;
  /// The keys in an entry.
  Index unit = 1;
  /// Query head h has the set (h + first_head) / heads_per_set.
  Index heads_per_set = 1;
  Index first_head = 0;

  [[nodiscard]] constexpr bool is_empty() const { return words.rows == 0; }

  /// Each token's word that has an entry's bit.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE const float* row_of(Index head, Index entry) const {
    return words.at((head + first_head) / heads_per_set * words_per_set + entry / kBitsPerWord);
  }
  [[nodiscard]] SHARDPRESS_HOST_DEVICE static bool has(float word, Index entry) {
    return (bits_of(word) >> static_cast<std::uint32_t>(entry % kBitsPerWord) & 1U) != 0;
  }
};

}  // namespace shardpress
