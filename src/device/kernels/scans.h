// Kernels of linear attention and state-space layers. runtime/chunked_scan.cpp has the algorithm.
#pragma once

#include "base/op_settings.h"
#include "device/kernels/lanes.h"

namespace shardpress {

/// A causal depthwise convolution of one sample.
struct Convolve {
  Matrix input;
  Matrix output;
  /// [rows, taps], of which the last tap is the present token's.
  const float* weights;
  /// May be null.
  const float* bias;
  Index taps;
  Index dilation = 1;

  [[nodiscard]] Extent extent() const { return {input.rows, input.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    Strip y;
    SHARDPRESS_EACH_LANE(l, lanes) { y[l] = bias != nullptr ? bias[row] : 0; }
    const float* x = input.at(row);
    for (Index tap = 0; tap < taps; ++tap) {
      const float weight = weights[row * taps + tap];
      const Index from = token - (taps - 1 - tap) * dilation;
      if (from >= 0) {
        SHARDPRESS_EACH_LANE(l, lanes) { y[l] += weight * x[from + l]; }
        continue;
      }
      for (Index l = -from; l < lanes && l < kMaxLanes; ++l) y.values[l] += weight * x[from + l];
    }
    store(y, output, row, token, lanes);
  }
};

/// Turns a scan's inputs into the logarithms of its decays, in place.
struct Discretize {
  /// [heads * channels, tokens]
  Matrix decays;
  /// Takes the steps, if it has data.
  Matrix steps;
  /// One for each row, and the logarithm of one for each head.
  const float* bias;
  const float* log_rates;
  Index channels;
  DecayRule rule;

  [[nodiscard]] Extent extent() const { return {decays.rows, decays.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    const float rate = exponential(log_rates[row / channels]);
    const float offset = bias[row];
    float* x = decays.at(row, token);
    if (rule.lower_bound != 0) {
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] = rule.lower_bound * sigmoid(rate * (x[l] + offset)); }
      return;
    }
    Strip step;
    SHARDPRESS_EACH_LANE(l, lanes) {
      step[l] = clamped(softplus(x[l] + offset), rule.least_step, rule.most_step);
      x[l] = -rate * step[l];
    }
    if (steps.data != nullptr) store(step, steps, row, token, lanes);
  }
};

/// The tokens in a chunk of a scan.
constexpr int kChunk = 64;

/// One chunk each of some samples, for each of some heads. Such a pair is a *task*, and staged
/// matrices have the rows of one task after those of another.
struct Chunks {
  static constexpr int kMostSamples = 16;

  /// Each chunk's first column in the batch, and its tokens. It is padded with zeros.
  int begins[kMostSamples];
  int sizes[kMostSamples];
  Index samples = 0;
  Index heads = 0;
  /// The channels of a head that have decays of their own: all of a key's, or 1.
  Index channels = 1;

  [[nodiscard]] constexpr Index tasks() const { return samples * heads; }

  /// Some of a task's tokens, in one row of the batch.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Strip read(Matrix batch, Index task, Index row, Index token,
                                                  int lanes) const {
    Strip strip{};
    const float* x = batch.at(row, begins[task / heads]);
    const int count = present(task, token, lanes);
    SHARDPRESS_EACH_LANE(l, count) { strip[l] = x[token + l]; }
    return strip;
  }

  /// How many of these lanes are not padding.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE int present(Index task, Index token, int lanes) const {
    const int left = sizes[task / heads] - static_cast<int>(token);
    return left < lanes ? left : lanes;
  }

  /// The row of a task's cumulative decays that holds for a channel of its keys.
  [[nodiscard]] constexpr Index decay_row(Index task, Index channel) const {
    return task * channels + channel % channels;
  }
};

/// The logarithm of a decay below which nothing is left.
constexpr float kFullDecay = -30;

/// e^x, or 0 where that is negligible. Subnormal operands would slow a GEMM a hundredfold.
SHARDPRESS_HOST_DEVICE inline float decay_factor(float x) {
  return x < kFullDecay ? 0.0F : exponential(x);
}

/// The running sums of each task's logarithms of decays.
struct SumDecays {
  Chunks chunks;
  Matrix decays;
  Matrix sums;

  [[nodiscard]] Extent extent() const { return {chunks.tasks() * chunks.channels, 1}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index /*lane*/, int /*lanes*/) const {
    const Index task = row / chunks.channels;
    const float* x =
        decays.at(row % (chunks.heads * chunks.channels), chunks.begins[task / chunks.heads]);
    const int size = chunks.present(task, 0, kChunk);
    float sum = 0;
    for (int token = 0; token < kChunk; ++token) {
      // A stronger decay would do no more, and would round away the weak ones after it.
      sum += token < size ? larger(kFullDecay - 1, x[token]) : 0;
      *sums.at(row, token) = sum;
    }
  }
};

/// Stages keys and queries. `plain` and `decayed` have the keys' columns and then the queries'.
struct StageChunkKeys {
  Chunks chunks;
  Matrix keys;
  Matrix queries;
  Index size;
  /// Head h reads key head (h + first_in_group) / group_size.
  Index group_size;
  Index first_in_group;
  Matrix sums;
  Matrix plain;
  /// Decayed from the chunk's start to each token.
  Matrix decayed;
  /// The keys, decayed from each token to the chunk's end.
  Matrix carried;

  [[nodiscard]] Extent extent() const { return {chunks.tasks() * size, kChunk}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    const Index task = row / size;
    const Index source = (task % chunks.heads + first_in_group) / group_size * size + row % size;
    const Strip key = chunks.read(keys, task, source, token, lanes);
    const Strip query = chunks.read(queries, task, source, token, lanes);
    store(key, plain, row, token, lanes);
    store(query, plain, row, kChunk + token, lanes);
    const float* sum = sums.at(chunks.decay_row(task, row % size));
    const float last = sum[kChunk - 1];
    float* both = decayed.at(row, token);
    float* to_end = carried.at(row, token);
    SHARDPRESS_EACH_LANE(l, lanes) {
      const float factor = decay_factor(sum[token + l]);
      both[l] = key[l] * factor;
      both[kChunk + l] = query[l] * factor;
      to_end[l] = key[l] * decay_factor(last - sum[token + l]);
    }
  }
};

/// Finishes the products of each token's key, by row, with later keys and then with queries, by
/// column: each decays over the tokens between, and those with keys take the later one's strength.
/// With one decay for a head, `pairs` comes with the plain products. Else they are taken here.
struct DecayPairs {
  Chunks chunks;
  Matrix plain;
  Index size;
  Matrix sums;
  Matrix strengths;
  Matrix pairs;
  bool with_keys;

  [[nodiscard]] Extent extent() const { return {chunks.tasks() * kChunk, kChunk}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    const Index task = row / kChunk;
    const Index earlier = row % kChunk;
    Strip of_keys{};
    Strip of_queries{};
    for (Index channel = 0; channel < chunks.channels; ++channel) {
      const float* sum = sums.at(chunks.decay_row(task, channel));
      const float* given = chunks.channels == 1 ? pairs.at(row) : plain.at(task * size + channel);
      const float key = chunks.channels == 1 ? 1 : given[earlier];
      const float* keys = given + (with_keys ? 0 : kChunk) + token;
      const float* queries = given + kChunk + token;
      const float start = sum[earlier];
      SHARDPRESS_EACH_LANE(l, lanes) {
        const float factor = key * decay_factor(smaller(0, sum[token + l] - start));
        of_keys[l] += factor * keys[l];
        of_queries[l] += factor * queries[l];
      }
    }
    const Strip strength = chunks.read(strengths, task, task % chunks.heads, token, lanes);
    const auto diagonal = static_cast<int>(earlier - token);
    float* y = pairs.at(row, token);
    SHARDPRESS_EACH_LANE(l, lanes) {
      y[l] = l > diagonal ? of_keys[l] * strength[l] : 0;
      y[kChunk + l] = l >= diagonal ? of_queries[l] : 0;
    }
  }
};

/// The inverse of I + A for each task, where A is strictly upper triangular.
struct InvertChunks {
  Matrix triangles;
  Matrix inverses;

  [[nodiscard]] Extent extent() const { return {inverses.rows / kChunk, kChunk}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index task, Index column, int lanes) const {
    for (Index row = kChunk - 1; row >= 0; --row) {
      Strip y;
      const auto diagonal = static_cast<int>(row - column);
      SHARDPRESS_EACH_LANE(l, lanes) { y[l] = l == diagonal ? 1.0F : 0.0F; }
      for (Index later = row + 1; later < column + lanes; ++later) {
        const float factor = *triangles.at(task * kChunk + row, later);
        const float* x = inverses.at(task * kChunk + later, column);
        SHARDPRESS_EACH_LANE(l, lanes) { y[l] -= factor * x[l]; }
      }
      float* result = inverses.at(task * kChunk + row, column);
      SHARDPRESS_EACH_LANE(l, lanes) { result[l] = magnitude(y[l]) < 1e-15F ? 0 : y[l]; }
    }
  }
};

/// staged = strength * (value - recalled), where `recalled` is left out if it has no data.
struct StageChunkValues {
  Chunks chunks;
  Matrix values;
  Index size;
  Matrix strengths;
  Matrix recalled;
  Matrix staged;

  [[nodiscard]] Extent extent() const { return {chunks.tasks() * size, kChunk}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    const Index task = row / size;
    Strip x = chunks.read(values, task, row % (chunks.heads * size), token, lanes);
    const Strip strength = chunks.read(strengths, task, task % chunks.heads, token, lanes);
    if (recalled.data != nullptr) {
      const float* known = recalled.at(row, token);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] -= known[l]; }
    }
    SHARDPRESS_EACH_LANE(l, lanes) { x[l] *= strength[l]; }
    store(x, staged, row, token, lanes);
  }
};

/// Decays each task's state, of [size, key channels], over its whole chunk.
struct DecayStates {
  Chunks chunks;
  Matrix sums;
  Matrix states;
  Index size;

  [[nodiscard]] Extent extent() const { return {chunks.tasks(), states.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index task, Index channel, int lanes) const {
    Strip factor;
    for (int l = 0; l < lanes && l < kMaxLanes; ++l)
      factor[l] = decay_factor(*sums.at(chunks.decay_row(task, channel + l), kChunk - 1));
    for (Index row = task * size; row < (task + 1) * size; ++row) {
      float* x = states.at(row, channel);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] *= factor[l]; }
    }
  }
};

/// Puts each task's outputs in the batch, plus its values times the head's skip if there are skips.
struct UnstageChunks {
  Chunks chunks;
  Matrix staged;
  Index size;
  Matrix values;
  const float* skips;
  Matrix output;

  [[nodiscard]] Extent extent() const { return {chunks.tasks() * size, kChunk}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    const Index task = row / size;
    const int count = chunks.present(task, token, lanes);
    if (count <= 0) return;
    const Index feature = row % (chunks.heads * size);
    const Index column = chunks.begins[task / chunks.heads] + token;
    const float skip = skips != nullptr ? skips[task % chunks.heads] : 0;
    const float* result = staged.at(row, token);
    const float* x = values.at(feature, column);
    float* y = output.at(feature, column);
    SHARDPRESS_EACH_LANE(l, count) { y[l] = result[l] + skip * x[l]; }
  }
};

}  // namespace shardpress
