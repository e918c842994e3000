#include "data/tokenizer/merge_table.h"

#include <bit>

#include "data/tokenizer/merge_loop.h"

namespace shardpress {

MergeTable::MergeTable(std::size_t count) : slots_(std::bit_ceil(count + count / 2 + 1)) {}

std::size_t MergeTable::slot_of(TokenId left, TokenId right) const {
  const std::uint64_t pair =
      static_cast<std::uint64_t>(left) << 32 | static_cast<std::uint32_t>(right);
  const std::uint64_t mixed = pair * 0x9E3779B97F4A7C15U;
  for (std::size_t probe = mixed >> 32;; ++probe) {
    const std::size_t slot = probe & (slots_.size() - 1);
    const Merge& merge = slots_[slot];
    if (merge.merged == kNone || (merge.left == left && merge.right == right)) return slot;
  }
}

void MergeTable::add(TokenId left, TokenId right, TokenId merged) {
  slots_[slot_of(left, right)] = {left, right, merged, next_rank_++};
}

void MergeTable::apply(Sample& ids, std::size_t start) const {
  merge_neighbours(ids, start, [&](TokenId left, TokenId right, Range /*positions*/) {
    const Merge& merge = slots_[slot_of(left, right)];
    return merge.merged == kNone ? PairMerge{} : PairMerge{merge.merged, merge.rank};
  });
}

}  // namespace shardpress
