#pragma once

#include <cstdint>

#include "models/layer_spec.h"
#include "models/values.h"

namespace shardpress {

/// One head of keys, with an entry for each `rate` tokens.
struct PooledKeys {
  RowSource values;
  Index rate = 1;
  /// Each token's logits within its window, and their bias by place. Without them it is a mean.
  RowSource gates;
  std::optional<TensorShape> bias;
  /// Whether the first half of the rows goes to the next window's entry, and the rest to its own.
  bool overlaps = false;
  /// Applied to the tokens, and to the entries.
  std::optional<NormSpec> token_norm;
  std::optional<NormSpec> norm;
  std::optional<Rope> rope;

  [[nodiscard]] Index size() const { return overlaps ? values.count / 2 : values.count; }
};

/// Whether a block keeps something for later blocks, or takes it from an earlier one.
enum class Sharing : std::uint8_t { kNone, kKeeps, kTakes };

/// Chooses the `kept` entries that each query sees. An entry's score is the weighted sum, over the
/// indexer's heads, of the positive part of its product with the query.
struct IndexerSpec {
  Index heads = 0;
  Index kept = 0;
  RowSource queries;
  /// One for each head; 1 if there are none.
  RowSource weights;
  PooledKeys keys;
  std::optional<NormSpec> query_norm;
  std::optional<Rope> rope;
  /// If set, each head chooses blocks of this many keys by their best product, for its share of
  /// attention's heads, and `local_blocks` up to the query are always among them.
  Index block = 0;
  Index local_blocks = 0;
  Sharing sharing = Sharing::kNone;

  /// The tokens in an entry.
  [[nodiscard]] Index unit() const { return block > 0 ? block : keys.rate; }
  [[nodiscard]] Index sets() const { return block > 0 ? heads : 1; }
};

/// Queries are multiplied by 1 + beta * log(1 + floor((position + shift) / period)).
struct Temperature {
  double beta;
  Index period;
  Index shift = 0;
};

/// Causal attention, with GQA if there are fewer KV heads than query heads.
struct AttentionOp {
  std::string module;
  Index heads = 0;
  Index kv_heads = 0;
  /// The dimensions of a query or key head, and of a value head.
  Index head_size = 0;
  Index value_size = head_size;
  float score_scale = 1;
  /// How many tokens a query sees; 0 for no limit.
  Index window = 0;
  /// If set, a query sees only its own chunk of this many tokens.
  Index chunk = 0;
  std::optional<Rope> rope;
  /// Applied before RoPE, to each head or, if they are that large, across all heads.
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  std::optional<NormSpec> value_norm;
  /// Whether engines cache a latent, and not keys and values.
  bool is_latent = false;

  RowSource queries;
  RowSource keys;
  /// Without these the rotated keys are the values, and the output is rotated back.
  RowSource values;
  /// MLA: the end of each key, which all heads share.
  RowSource common_key;
  /// Their sigmoids multiply the output. There is one for each head, or for each feature.
  RowSource gates;

  float soft_cap = 0;
  std::optional<TensorShape> sinks;
  std::optional<Temperature> temperature;
  /// Entries that each query sees beside its window. They are keys and values at once.
  std::optional<PooledKeys> pooled;
  /// It chooses among those entries if there are any, and else among the keys.
  std::optional<IndexerSpec> indexer;
  Sharing kv_sharing = Sharing::kNone;

  [[nodiscard]] ValueId shared_kv() const { return window > 0 ? kSharedSlidingKv : kSharedKv; }
  [[nodiscard]] bool rotates_back() const { return keys.exists() && !values.exists(); }
};

}  // namespace shardpress
