#pragma once

// The loop of byte-pair encoding, which tokenizer.json's merges and tiktoken's ranks share.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "data/samples/samples.h"

namespace shardpress {

constexpr TokenId kNoToken = -1;

/// The token that two neighbours become, if any. The merge of the lowest rank is made first.
struct PairMerge {
  TokenId merged = kNoToken;
  std::uint32_t rank = 0;
};

struct SymbolLinks {
  Index previous = 0;
  Index next = 0;
};

struct MergeCandidate {
  PairMerge merge;
  Index position = 0;

  friend bool operator>(const MergeCandidate& a, const MergeCandidate& b) {
    return a.merge.rank != b.merge.rank ? a.merge.rank > b.merge.rank : a.position > b.position;
  }
};

/// Merges neighbours in `ids`, from position `start` on, until no more can be: the lowest rank
/// first, and then from the left. Takes O(n log n) time.
///
/// `find(left, right, positions)` gives the `PairMerge` of two tokens. The `Range` of positions,
/// counted from `start`, holds the original symbols that the two were made of.
template <class Find>
void merge_neighbours(Sample& ids, std::size_t start, const Find& find) {
  const std::span<TokenId> symbols = std::span(ids).subspan(start);
  const Index size = std::ssize(symbols);
  if (size < 2) return;

  std::vector<SymbolLinks> links(size);
  for (Index i = 0; i < size; ++i) links[i] = {i - 1, i + 1};
  const auto merge_at = [&](Index position) -> PairMerge {
    if (position < 0 || symbols[position] == kNoToken || links[position].next == size) return {};
    const Index next = links[position].next;
    return find(symbols[position], symbols[next], Range{position, links[next].next});
  };

  std::vector<MergeCandidate> heap;
  heap.reserve(size);
  const auto propose = [&](Index position) {
    const PairMerge merge = merge_at(position);
    if (merge.merged == kNoToken) return;
    heap.push_back({merge, position});
    std::push_heap(heap.begin(), heap.end(), std::greater());
  };
  for (Index i = 0; i + 1 < size; ++i) propose(i);

  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), std::greater());
    const MergeCandidate best = heap.back();
    heap.pop_back();
    // A candidate goes stale when either of its symbols takes part in another merge.
    if (merge_at(best.position).merged != best.merge.merged) continue;
    SymbolLinks& link = links[best.position];
    symbols[best.position] = best.merge.merged;
    symbols[link.next] = kNoToken;
    link.next = links[link.next].next;
    if (link.next < size) links[link.next].previous = best.position;
    propose(link.previous);
    propose(best.position);
  }
  ids.erase(std::remove(ids.end() - size, ids.end(), kNoToken), ids.end());
}

}  // namespace shardpress
