#pragma once

#include "device/gpu_shapes.h"
#include "device/kernels/teams.h"

namespace shardpress::cuda {

/// A `SampleGroup` staged side by side, with each head starting at a multiple of `pitch` rows.
struct GroupLayout {
  static constexpr Index kPadding = -1;

  SampleGroup group;
  int head_size;
  int pitch;

  [[nodiscard]] constexpr Index head_of(Index row) const {
    return static_cast<int>(row) / head_size;
  }
  /// Maps a row of the batch to its staged row.
  [[nodiscard]] constexpr Index staged_row(Index row) const {
    return row + head_of(row) * (pitch - head_size);
  }
  /// Maps a staged column to the batch's column, or to `kPadding`.
  [[nodiscard]] constexpr Index token_at(Index column) const {
    const int slot = static_cast<int>(column) / group.length;
    const Index token = group.begins[slot] + column - Index{slot} * group.length;
    return token < group.ends[slot] ? token : kPadding;
  }
};

struct StageHeads {
  Matrix batch;
  Operand staged;
  GroupLayout layout;

  [[nodiscard]] Extent extent() const { return {batch.rows, layout.group.columns()}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index column, int /*lanes*/) const {
    const Index token = layout.token_at(column);
    Strip value;
    value[0] = token == GroupLayout::kPadding ? 0 : *batch.at(row, token);
    store(value, staged, layout.staged_row(row), column, 1);
  }
};

/// The first half of a softmax: each query's unnormalized weights, which are 0 for masked keys, and
/// their sum.
struct WeighKeys {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  /// [samples * queries, keys and then pooled entries]
  Matrix scores;
  Operand weights;
  /// The softmax denominators, [samples, positions].
  Matrix masses;
  /// The positions of the queries and of the keys within a sample.
  Range queries;
  Range keys;
  Index window;
  SampleGroup group;
  Index head;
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
    float largest = sinks != nullptr ? sinks[head] : -3e38F;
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
    if (sinks != nullptr) mass += exponential(sinks[head] - largest);
    if (team.member() == 0)
      *masses.at(row / queries.size(), queries.begin + row % queries.size()) = mass;
  }

  struct Query {
    const float* scores;
    /// The columns of the keys that it sees, and the end of those of the pooled entries.
    int begin;
    int end;
    int pooled_end;
    /// The first word of its selection; null if none applies, as for padding.
    const float* words;
  };

  [[nodiscard]] SHARDPRESS_HOST_DEVICE Query query_of(Index row) const {
    const Index slot = row / queries.size();
    const Index position = queries.begin + row % queries.size();
    const Index end = position + 1 - keys.begin;
    const Index token = group.begins[slot] + position;
    return {scores.at(row), static_cast<int>(end > window ? end - window : 0),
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
  Matrix staged;
  /// The softmax denominators, [heads, staged columns].
  Matrix masses;
  Operand batch;
  GroupLayout layout;

  [[nodiscard]] Extent extent() const { return {batch.rows, layout.group.columns()}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index column, int /*lanes*/) const {
    const Index token = layout.token_at(column);
    if (token == GroupLayout::kPadding) return;
    Strip value;
    value[0] = *staged.at(layout.staged_row(row), column) / *masses.at(layout.head_of(row), column);
    store(value, batch, row, token, 1);
  }
};

}  // namespace shardpress::cuda
