#include "data/tokenizer/merge_table.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <span>

namespace shardpress {
namespace {

struct Links {
  Index previous = 0;
  Index next = 0;
};

struct Candidate {
  std::uint32_t rank = 0;
  TokenId merged = 0;
  Index position = 0;

  friend bool operator>(const Candidate& a, const Candidate& b) {
    return a.rank != b.rank ? a.rank > b.rank : a.position > b.position;
  }
};

}  // namespace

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
  const std::span<TokenId> symbols = std::span(ids).subspan(start);
  const Index size = std::ssize(symbols);
  if (size < 2) return;

  std::vector<Links> links(size);
  for (Index i = 0; i < size; ++i) links[i] = {i - 1, i + 1};
  const auto merge_at = [&](Index position) {
    if (position < 0 || symbols[position] == kNone || links[position].next == size) return Merge{};
    return slots_[slot_of(symbols[position], symbols[links[position].next])];
  };

  std::vector<Candidate> heap;
  heap.reserve(size);
  const auto propose = [&](Index position) {
    const Merge merge = merge_at(position);
    if (merge.merged == kNone) return;
    heap.push_back({merge.rank, merge.merged, position});
    std::push_heap(heap.begin(), heap.end(), std::greater());
  };
  for (Index i = 0; i + 1 < size; ++i) propose(i);

  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), std::greater());
    const Candidate best = heap.back();
    heap.pop_back();
    // A candidate goes stale when either of its symbols takes part in another merge.
    if (merge_at(best.position).merged != best.merged) continue;
    Links& link = links[best.position];
    symbols[best.position] = best.merged;
    symbols[link.next] = kNone;
    link.next = links[link.next].next;
    if (link.next < size) links[link.next].previous = best.position;
    propose(link.previous);
    propose(best.position);
  }
  ids.erase(std::remove(ids.end() - size, ids.end(), kNone), ids.end());
}

}  // namespace shardpress
