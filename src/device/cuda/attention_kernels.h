#pragma once

#include "device/cuda/staged_heads.h"
#include "device/kernels/teams.h"

namespace shardpress::cuda {

/// The first half of a softmax: each query's unnormalized weights, which are 0 for masked keys, and
/// their sum.
struct WeighKeys {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  /// [heads * samples * queries, keys and then pooled entries]
  Matrix scores;
  Operand weights;
  /// The softmax denominators, [heads * samples, positions].
  Matrix masses;
  /// The positions of the queries and of the keys within a sample.
  Range queries;
  Range keys;
  Index window;
  SampleGroup group;
  /// The heads of the first rows. Any further rows are of heads of zeros.
  Range heads;
  // See `Attention`.
  const float* sinks;
  float soft_cap;
  Index pool_rate;
  KeySelection selection;

  [[nodiscard]] Extent extent() const { return {scores.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    const int columns = static_cast<int>(scores.columns);
    const Query query = query_of(row);
    float largest = sinks != nullptr ? sinks[query.head] : -3e38F;
    for (int key = query.begin + team.member(); key < columns; key += Team::kSize)
      largest = larger(score_of(query, key), largest);
    largest = team.max(largest);

    // Several loads are issued together, since the compiler cannot move one ahead of a store.
    constexpr int kAtOnce = 4;
    float mass = 0;
    for (int first = team.member(); first < columns; first += kAtOnce * Team::kSize) {
      float seen[kAtOnce];
      for (int i = 0, key = first; i < kAtOnce; ++i, key += Team::kSize)
        seen[i] = score_of(query, key);
      for (int i = 0, key = first; i < kAtOnce && key < columns; ++i, key += Team::kSize) {
        Strip weight;
        weight[0] = exponential(seen[i] - largest);
        mass += weight[0];
        store(weight, weights, row, key, 1);
      }
    }
    mass = team.sum(mass);
    if (sinks != nullptr) mass += exponential(sinks[query.head] - largest);
    if (team.member() == 0)
      *masses.at(row / queries.size(), queries.begin + row % queries.size()) = mass;
  }

  struct Query {
    const float* scores;
    Index head;
    /// The columns of the keys that it sees, and the end of those of the pooled entries.
    int begin;
    int end;
    int pooled_end;
    /// The first word of its selection; null if none applies, as for padding.
    const float* words;
  };

  [[nodiscard]] SHARDPRESS_HOST_DEVICE Query query_of(Index row) const {
    const auto matrix = static_cast<int>(row / queries.size());
    const int slot = matrix % group.count;
    const Index head =
        heads.begin + (matrix / group.count < heads.size() ? matrix / group.count : 0);
    const Index position = queries.begin + row % queries.size();
    const Index end = position + 1 - keys.begin;
    const Index token = group.begins[slot] + position;
    return {scores.at(row),
            head,
            static_cast<int>(end > window ? end - window : 0),
            static_cast<int>(end),
            static_cast<int>(keys.size() + (pool_rate > 0 ? (position + 1) / pool_rate : 0)),
            selection.is_empty() || token >= group.ends[slot] ? nullptr
                                                              : selection.row_of(head, 0) + token};
  }

  [[nodiscard]] SHARDPRESS_HOST_DEVICE float score_of(const Query& query, int key) const {
    const bool is_pooled = key >= keys.size();
    if (is_pooled ? key >= query.pooled_end : key < query.begin || key >= query.end)
      return -INFINITY;
    if (query.words != nullptr && is_pooled == (pool_rate > 0)) {
      // A GPU divides 64-bit integers in software, which would cost more than the softmax.
      const int entry = is_pooled
                            ? key - static_cast<int>(keys.size())
                            : static_cast<int>(keys.begin + key) / static_cast<int>(selection.unit);
      const float word = query.words[entry / KeySelection::kBitsPerWord * selection.words.stride];
      if (!KeySelection::has(word, entry)) return -INFINITY;
    }
    return soft_cap > 0 ? soft_capped(query.scores[key], soft_cap) : query.scores[key];
  }
};

/// Finishes the softmax: divides each query's output by its denominator, into the batch.
struct UnstageHeads {
  static constexpr bool kIsElementwise = true;

  Matrix staged;
  /// The softmax denominators, [heads * samples, positions].
  Matrix masses;
  Operand batch;
  GroupLayout layout;

  [[nodiscard]] Extent extent() const { return {batch.rows * layout.group.count, staged.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index position, int lanes) const {
    const GroupLayout::Place place = layout.place_of(row);
    const int real = layout.real_lanes(place, position, lanes);
    if (real == 0) return;
    Strip values = load(staged.at(layout.staged_row(place), position), real);
    const Strip mass =
        load(masses.at(place.head * layout.group.count + place.slot, position), real);
    SHARDPRESS_EACH_LANE(l, real) { values[l] /= mass[l]; }
    store(values, batch, Index{place.head} * layout.head_size + place.feature,
          layout.group.begins[place.slot] + position, real);
  }
};

}  // namespace shardpress::cuda
