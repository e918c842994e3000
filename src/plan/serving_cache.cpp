#include "plan/serving_cache.h"

namespace shardpress {
namespace {

constexpr Index kHalfBytes = 2;
constexpr Index kStateBytes = 4;

Index cached_features(const Site& site, const AttentionOp& op) {
  if (op.rotates_back()) return op.kv_heads * op.head_size;
  if (op.is_latent) return site.columns() + op.common_key.count;
  return op.kv_heads * (op.head_size + op.value_size);
}

void add_attention_cache(const Site& site, const AttentionOp& op, Index bytes,
                         ServingCache& cache) {
  if (op.kv_sharing == Sharing::kTakes) return;
  const Index entry = bytes * cached_features(site, op);
  const Index span = op.window > 0 ? op.window : op.chunk;
  cache.sequence_bytes += span * entry;
  cache.token_bytes += span > 0 ? 0 : entry;
  const auto pooled = [](const PooledKeys& keys) {
    return ceil_div(kHalfBytes * keys.size(), keys.rate);
  };
  if (op.pooled) cache.token_bytes += pooled(*op.pooled);
  if (op.indexer) cache.token_bytes += pooled(op.indexer->keys);
}

Index state_bytes(const ScanOp& op) {
  Index bytes = kStateBytes * op.heads * op.key_size() * op.value_size();
  for (const ScanOp::Convolved* input : {&op.queries, &op.keys, &op.values})
    bytes += kHalfBytes * input->rows.count * (input->convolution.taps() - 1);
  return bytes;
}

}  // namespace

ServingCache serving_cache(const Architecture& model, bool is_fp8) {
  ServingCache cache;
  for (const BlockSpec& block : model.blocks) {
    for (const Site& site : block.sites) {
      if (const auto* op = std::get_if<AttentionOp>(&site.then))
        add_attention_cache(site, *op, is_fp8 ? 1 : kHalfBytes, cache);
      if (const auto* op = std::get_if<ScanOp>(&site.then))
        cache.sequence_bytes += state_bytes(*op);
    }
  }
  return cache;
}

}  // namespace shardpress
