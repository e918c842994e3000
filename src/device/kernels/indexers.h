// Kernels of sparse attention, which pool keys and choose among them. Each takes one sample.
#pragma once

#include "device/kernels/teams.h"
#include "device/key_selection.h"

namespace shardpress {

/// Pools each window of `rate` tokens into one column, by a softmax of `gates` for each feature.
struct PoolKeys {
  Matrix values;
  /// Without data, the pool is a mean.
  Matrix gates;
  /// [rate, rows of values], added to the gates.
  const float* bias;
  /// [features, whole windows]. If `values` has twice as many rows, a column also pools the window
  /// before its own, from the first half of them.
  Matrix output;
  Index rate;

  [[nodiscard]] Extent extent() const { return {output.rows, output.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index feature, Index first, int lanes) const {
    const Index shift = values.rows - output.rows;
    for (Index window = first; window < first + lanes; ++window) {
      float largest = -3e38F;
      float mass = 0;
      float sum = 0;
      for (Index place = shift > 0 && window > 0 ? -rate : 0; place < rate; ++place) {
        const Index row = place < 0 ? feature : feature + shift;
        const Index token = window * rate + place;
        const float gate = gates.data != nullptr
                               ? *gates.at(row, token) + bias[token % rate * values.rows + row]
                               : 0;
        const float top = larger(gate, largest);
        const float shrink = exponential(largest - top);
        const float weight = exponential(gate - top);
        largest = top;
        mass = mass * shrink + weight;
        sum = sum * shrink + weight * *values.at(row, token);
      }
      *output.at(feature, window) = sum / mass;
    }
  }
};

/// Adds the positive parts of some heads' products with the keys to the scores, head by head.
struct AddIndexScores {
  /// [heads * entries, queries]
  Matrix products;
  /// [heads, queries]. Without data, each is 1.
  Matrix weights;
  Matrix scores;
  bool is_first;

  [[nodiscard]] Extent extent() const { return {scores.rows, scores.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index entry, Index query, int lanes) const {
    Strip sum = is_first ? Strip{} : load(scores.at(entry, query), lanes);
    for (Index head = 0; head < products.rows / scores.rows; ++head) {
      Strip x = load(products.at(head * scores.rows + entry, query), lanes);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] = larger(0, x[l]); }
      if (weights.data != nullptr) {
        const float* weight = weights.at(head, query);
        SHARDPRESS_EACH_LANE(l, lanes) { x[l] *= weight[l]; }
      }
      SHARDPRESS_EACH_LANE(l, lanes) { sum[l] += x[l]; }
    }
    store(sum, scores, entry, query, lanes);
  }
};

/// Scores each block of keys by the largest product of those that a query can see. The `local`
/// blocks up to the query's own get the highest score.
struct ScoreKeyBlocks {
  /// [keys, queries]
  Matrix products;
  Matrix scores;
  Index size;
  Index local;
  Index first_query;

  [[nodiscard]] Extent extent() const { return {scores.rows, scores.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index block, Index query, int lanes) const {
    Strip best;
    const auto near = static_cast<int>((block + local) * size - first_query - query);
    SHARDPRESS_EACH_LANE(l, lanes) { best[l] = l < near ? INFINITY : -INFINITY; }
    for (Index key = block * size; key < (block + 1) * size && key < products.rows; ++key) {
      const float* x = products.at(key, query);
      const auto first_seeing = static_cast<int>(key - first_query - query);
      SHARDPRESS_EACH_LANE(l, lanes) {
        best[l] = larger(l >= first_seeing ? x[l] : -INFINITY, best[l]);
      }
    }
    store(best, scores, block, query, lanes);
  }
};

/// Each query's top-k entries, as the words of a `KeySelection`. Ties go to the earlier entry.
struct SelectEntries {
  static constexpr Teamwork kTeamwork = Teamwork::kDownColumns;

  /// [entries, queries]
  Matrix scores;
  Matrix words;
  Index kept;
  Index unit;
  Index first_query;
  /// Whether the entry that a query is in competes while it is incomplete. If not, it is selected.
  bool scores_tail;

  [[nodiscard]] Extent extent() const { return {1, scores.columns}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index query, int lanes, Team team) const {
    std::int32_t candidates[kMaxLanes] = {};
    for (int l = 0; l < lanes && l < kMaxLanes; ++l) {
      const Index seen = first_query + query + l + 1;
      candidates[l] = static_cast<std::int32_t>(scores_tail ? ceil_div(seen, unit) : seen / unit);
    }
    const auto count_from = [&](const std::uint32_t* least) {
      Strip count{};
      for (Index entry = team.member(); entry < scores.rows; entry += Team::kSize) {
        const float* x = scores.at(entry, query);
        const auto number = static_cast<std::int32_t>(entry);
        SHARDPRESS_EACH_LANE(l, lanes) {
          const float reaches = rank_of(x[l]) >= least[l] ? 1.0F : 0.0F;
          count[l] += number < candidates[l] ? reaches : 0.0F;
        }
      }
      team.sum_lanes(count);
      return count;
    };
    // Bit by bit, the highest rank that `kept` entries reach.
    std::uint32_t threshold[kMaxLanes] = {};
    std::uint32_t trial[kMaxLanes] = {};
    for (std::uint32_t bit = 1U << 31U; bit != 0; bit >>= 1U) {
      SHARDPRESS_EACH_LANE(l, lanes) { trial[l] = threshold[l] | bit; }
      const Strip count = count_from(trial);
      SHARDPRESS_EACH_LANE(l, lanes) {
        threshold[l] = count[l] >= static_cast<float>(kept) ? trial[l] : threshold[l];
      }
    }
    SHARDPRESS_EACH_LANE(l, lanes) { trial[l] = threshold[l] + 1; }
    const Strip above = count_from(trial);
    for (int l = 0; team.member() == 0 && l < lanes && l < kMaxLanes; ++l)
      mark(query + l, candidates[l], threshold[l], kept - static_cast<Index>(above[l]));
  }

  /// An integer in the order of the floats, in which the two zeros tie.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE static std::uint32_t rank_of(float score) {
    const std::uint32_t size = bits_of(magnitude(score));
    return score < 0 ? 0x80000000U - size : 0x80000000U + size;
  }

  SHARDPRESS_HOST_DEVICE void mark(Index query, Index candidates, std::uint32_t threshold,
                                   Index ties) const {
    const Index own = (first_query + query) / unit;
    for (Index first = 0; first <= own; first += KeySelection::kBitsPerWord) {
      std::uint32_t word = 0;
      for (Index entry = first; entry < first + KeySelection::kBitsPerWord && entry <= own;
           ++entry) {
        const std::uint32_t rank = entry < candidates ? rank_of(*scores.at(entry, query)) : ~0U;
        if (rank > threshold || (rank == threshold && ties-- > 0))
          word |= 1U << static_cast<std::uint32_t>(entry - first);
      }
      *words.at(first / KeySelection::kBitsPerWord, query) = float_from(word);
    }
  }
};

}  // namespace shardpress
