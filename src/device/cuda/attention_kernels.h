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

  /// [samples * queries, keys]
  Matrix scores;
  Operand weights;
  /// The softmax denominators, [samples, positions].
  Matrix masses;
  /// The queries' positions within a sample.
  Range queries;
  Index first_key;
  Index window;

  [[nodiscard]] Extent extent() const { return {scores.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    const Index position = queries.begin + row % queries.size();
    const int end = static_cast<int>(position + 1 - first_key);
    const int begin = end > window ? static_cast<int>(end - window) : 0;
    const float* score = scores.at(row);
    float largest = -INFINITY;
    for (int key = begin + team.member(); key < end; key += Team::kSize) {
      largest = larger(score[key], largest);
    }
    largest = team.max(largest);

    // Several loads are issued together, since the compiler cannot move one ahead of a store.
    constexpr int kAtOnce = 4;
    const int keys = static_cast<int>(scores.columns);
    float mass = 0;
    for (int first = team.member(); first < keys; first += kAtOnce * Team::kSize) {
      float seen[kAtOnce];
      for (int i = 0, key = first; i < kAtOnce; ++i, key += Team::kSize) {
        seen[i] = begin <= key && key < end ? score[key] : -INFINITY;
      }
      for (int i = 0, key = first; i < kAtOnce && key < keys; ++i, key += Team::kSize) {
        Strip weight;
        weight[0] = exponential(seen[i] - largest);
        mass += weight[0];
        store(weight, weights, row, key, 1);
      }
    }
    mass = team.sum(mass);
    if (team.member() == 0) *masses.at(row / queries.size(), position) = mass;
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
