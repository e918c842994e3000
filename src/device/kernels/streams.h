// Kernels of models with several residual streams. Matrices are [features, tokens].
#pragma once

#include "base/op_settings.h"
#include "device/kernels/teams.h"

namespace shardpress {

/// Turns logits into the weights of manifold-constrained hyper-connections, in place. There is a
/// row for reading each stream. If there are more, each stream has one for writing it, and then
/// come those of a doubly stochastic matrix from old streams to new.
struct WeighStreams {
  Matrix weights;
  Index streams;
  /// A bias for each row, and a scale for each of the three kinds.
  const float* bias;
  const float* scales;
  float epsilon;
  Index sinkhorn_steps;

  [[nodiscard]] Extent extent() const { return {1, weights.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index token, int lanes) const {
    for (Index row = 0; row < weights.rows; ++row) {
      const Index kind = row < 2 * streams ? row / streams : 2;
      float* x = weights.at(row, token);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] = x[l] * scales[kind] + bias[row]; }
      if (kind == 2) continue;
      SHARDPRESS_EACH_LANE(l, lanes) {
        x[l] = kind == 0 ? sigmoid(x[l]) + epsilon : 2 * sigmoid(x[l]);
      }
    }
    if (weights.rows == streams) return;
    for (Index from = 0; from < streams; ++from) take_softmax((2 + from) * streams, token, lanes);
    for (Index step = 0; step == 0 || step < sinkhorn_steps; ++step) {
      for (Index from = 0; step > 0 && from < streams; ++from)
        divide_by_sum((2 + from) * streams, 1, token, lanes);
      for (Index to = 0; to < streams; ++to) divide_by_sum(2 * streams + to, streams, token, lanes);
    }
  }

  SHARDPRESS_HOST_DEVICE void take_softmax(Index first, Index token, int lanes) const {
    Strip largest = load(weights.at(first, token), lanes);
    Strip mass{};
    for (Index row = first; row < first + streams; ++row) {
      const float* x = weights.at(row, token);
      SHARDPRESS_EACH_LANE(l, lanes) { largest[l] = larger(x[l], largest[l]); }
    }
    for (Index row = first; row < first + streams; ++row) {
      float* x = weights.at(row, token);
      SHARDPRESS_EACH_LANE(l, lanes) {
        x[l] = exponential(x[l] - largest[l]);
        mass[l] += x[l];
      }
    }
    for (Index row = first; row < first + streams; ++row) {
      float* x = weights.at(row, token);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] = x[l] / mass[l] + epsilon; }
    }
  }

  SHARDPRESS_HOST_DEVICE void divide_by_sum(Index first, Index step, Index token, int lanes) const {
    Strip sum{};
    for (Index i = 0; i < streams; ++i) {
      const float* x = weights.at(first + i * step, token);
      SHARDPRESS_EACH_LANE(l, lanes) { sum[l] += x[l]; }
    }
    for (Index i = 0; i < streams; ++i) {
      float* x = weights.at(first + i * step, token);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] /= sum[l] + epsilon; }
    }
  }
};

/// The same features of each stream.
struct StreamViews {
  Matrix of[kMostStreams];
  Index count = 0;
};

/// output = factor * the weighted sum of the streams. A stream's weights have one row, or one for
/// each feature.
struct CollapseStreams {
  /// First, since the emulation cannot clear padding after the views and may take it for a pointer.
  float factor;
  StreamViews streams;
  StreamViews weights;
  Matrix output;

  [[nodiscard]] Extent extent() const { return {output.rows, output.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    Strip sum{};
    for (Index i = 0; i < streams.count; ++i) {
      const float* x = streams.of[i].at(row, token);
      const float* weight = weights.of[i].at(row % weights.of[i].rows, token);
      SHARDPRESS_EACH_LANE(l, lanes) { sum[l] += weight[l] * x[l]; }
    }
    float* y = output.at(row, token);
    SHARDPRESS_EACH_LANE(l, lanes) { y[l] = factor * sum[l]; }
  }
};

/// Adds a sublayer's output to each stream, times that stream's row of `weights`. If `weights` has
/// more rows, they are the matrix that first mixes the streams.
struct UpdateStreams {
  StreamViews streams;
  Matrix weights;
  Matrix addend;

  [[nodiscard]] Extent extent() const { return {addend.rows, addend.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    const Index count = streams.count;
    const bool mixes = weights.rows > count;
    // The loops over this have a constant bound, so that a GPU keeps it in registers.
    Strip old[kMostStreams];
    for (int i = 0; i < kMostStreams; ++i) {
      if (mixes && i < count) old[i] = load(streams.of[i].at(row, token), lanes);
    }
    const float* x = addend.at(row, token);
    for (Index to = 0; to < count; ++to) {
      float* y = streams.of[to].at(row, token);
      Strip sum = mixes ? Strip{} : load(y, lanes);
      for (int from = 0; from < kMostStreams; ++from) {
        if (!mixes || from >= count) continue;
        const float* weight = weights.at((1 + from) * count + to, token);
        SHARDPRESS_EACH_LANE(l, lanes) { sum[l] += weight[l] * old[from][l]; }
      }
      const float* weight = weights.at(to, token);
      SHARDPRESS_EACH_LANE(l, lanes) { y[l] = sum[l] + weight[l] * x[l]; }
    }
  }
};

/// Gives each stream the values, gated by how well its keys and queries agree. It replaces the
/// keys. Those and the queries are [streams * features, tokens].
struct GateByAgreement {
  static constexpr Teamwork kTeamwork = Teamwork::kDownColumns;

  Matrix keys;
  Matrix queries;
  Matrix values;

  [[nodiscard]] Extent extent() const { return {keys.rows / values.rows, keys.columns}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index stream, Index token, int lanes, Team team) const {
    const Index size = values.rows;
    Strip gate{};
    for (Index i = team.member(); i < size; i += Team::kSize) {
      const float* key = keys.at(stream * size + i, token);
      const float* query = queries.at(stream * size + i, token);
      SHARDPRESS_EACH_LANE(l, lanes) { gate[l] += key[l] * query[l]; }
    }
    team.sum_lanes(gate);
    const float root = std::sqrt(static_cast<float>(size));
    SHARDPRESS_EACH_LANE(l, lanes) {
      const float strength = std::sqrt(larger(1e-6F, magnitude(gate[l]) / root));
      gate[l] = sigmoid(gate[l] < 0 ? -strength : strength);
    }
    for (Index i = team.member(); i < size; i += Team::kSize) {
      const float* x = values.at(i, token);
      float* y = keys.at(stream * size + i, token);
      SHARDPRESS_EACH_LANE(l, lanes) { y[l] = gate[l] * x[l]; }
    }
  }
};

}  // namespace shardpress
