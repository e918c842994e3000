#pragma once

// Kernels that write samples a token at a time. Each column is the newest token of another sample.

#include "base/split_mix.h"
#include "device/kernels/lanes.h"

namespace shardpress {

/// Attention of one query for each sample to that sample's KV cache.
struct AttendToCache {
  /// [heads * head_size, samples]
  Matrix queries;
  /// `position_rows` for each position: the keys of its KV heads, and from `key_rows` on the
  /// values.
  Operand cache;
  Index position_rows;
  Index key_rows;
  /// The positions that the queries see.
  Range seen;
  /// [heads * value_size, samples]
  Matrix output;
  // The rest is as in `Attention`.
  Index head_size;
  Index value_size;
  Index group_size;
  Index first_in_group;
  float score_scale;
  float soft_cap;
  const float* sinks;

  [[nodiscard]] Extent extent() const { return {queries.rows / head_size, queries.columns}; }

  [[nodiscard]] SHARDPRESS_HOST_DEVICE Strip score(Index head, Index first_key, Index sample,
                                                   int lanes) const {
    Strip sum{};
    for (Index i = 0; i < head_size; ++i) {
      const Strip key = load(cache, first_key + i, sample, lanes);
      const float* query = queries.at(head * head_size + i, sample);
      SHARDPRESS_EACH_LANE(l, lanes) { sum[l] += query[l] * key[l]; }
    }
    SHARDPRESS_EACH_LANE(l, lanes) { sum[l] *= score_scale; }
    if (soft_cap > 0) {
      SHARDPRESS_EACH_LANE(l, lanes) { sum[l] = soft_capped(sum[l], soft_cap); }
    }
    return sum;
  }

  // A running softmax, which keeps the output normalized after every position.
  SHARDPRESS_HOST_DEVICE void operator()(Index head, Index sample, int lanes) const {
    const Index kv_head = (head + first_in_group) / group_size;
    Strip largest;
    Strip mass;
    const float sink = sinks != nullptr ? sinks[head] : -INFINITY;
    SHARDPRESS_EACH_LANE(l, lanes) {
      largest[l] = sink;
      mass[l] = 1;
    }
    for (Index i = 0; i < value_size; ++i)
      store(Strip{}, output.at(head * value_size + i, sample), lanes);
    for (Index position = seen.begin; position < seen.end; ++position) {
      const Index first = position * position_rows;
      Strip share = score(head, first + kv_head * head_size, sample, lanes);
      SHARDPRESS_EACH_LANE(l, lanes) {
        const float top = larger(largest[l], share[l]);
        const float weight = exponential(share[l] - top);
        mass[l] = mass[l] * exponential(largest[l] - top) + weight;
        largest[l] = top;
        share[l] = weight / mass[l];
      }
      for (Index i = 0; i < value_size; ++i) {
        const Strip value = load(cache, first + key_rows + kv_head * value_size + i, sample, lanes);
        float* mean = output.at(head * value_size + i, sample);
        SHARDPRESS_EACH_LANE(l, lanes) { mean[l] += share[l] * (value[l] - mean[l]); }
      }
    }
  }
};

/// Adds Gumbel noise to logits, after which the largest is a draw from their softmax.
struct AddGumbelNoise {
  static constexpr bool kIsElementwise = true;

  /// [ids, samples]
  Matrix logits;
  /// A logit's noise follows from these, so it does not matter who computes it.
  std::uint64_t seed;
  Index first_id;
  Index first_sample;

  [[nodiscard]] Extent extent() const { return {logits.rows, logits.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index sample, int lanes) const {
    const std::uint64_t stream = split_mix(seed, first_id + row);
    Strip uniform;
    SHARDPRESS_EACH_LANE(l, lanes) {
      const auto bits =
          static_cast<std::int32_t>(split_mix(stream, first_sample + sample + l) >> 41);
      uniform[l] = (static_cast<float>(bits) + 0.5F) * 0x1p-23F;
    }
    Strip x = load(logits.at(row, sample), lanes);
    SHARDPRESS_EACH_LANE(l, lanes) { x[l] -= logarithm(-logarithm(uniform[l])); }
    store(x, logits.at(row, sample), lanes);
  }
};

}  // namespace shardpress
