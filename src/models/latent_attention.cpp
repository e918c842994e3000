#include "models/latent_attention.h"

#include <cmath>

namespace shardpress {
namespace {

// For each block, whether it takes the choice of the indexer before it.
std::vector<bool> read_shared_indexers(Decoder& decoder) {
  const Fields& config = decoder.config();
  constexpr const char* kPattern = "index_topk_pattern";
  const std::string pattern = config.is_text(kPattern) ? config.text(kPattern) : "";
  if (!pattern.empty() &&
      (std::ssize(pattern) < decoder.blocks() || pattern.find_first_not_of("FS") != pattern.npos))
    throw config.error(kPattern, "does not have an F or an S for each layer", kWrongConfig);
  const Index period = std::max<Index>(1, config.integer("index_topk_freq", 1));
  const Index offset =
      std::clamp(config.integer("index_skip_topk_offset", 2), -limits::kBlocks, limits::kBlocks);
  const bool is_listed = !config.has("indexer_types") && config.is_list(kPattern);
  return decoder.blocks_of_type(
      is_listed ? kPattern : "indexer_types", "shared", "full", [&](Index i) {
        return pattern.empty() ? std::max<Index>(0, i - offset + 1) % period != 0
                               : pattern[i] == 'S';
      });
}

}  // namespace

LatentAttention::LatentAttention(Decoder& decoder, const LatentDefaults& defaults)
    : decoder_(decoder), has_bias_(decoder.config().flag("attention_bias", false)) {
  const Fields& config = decoder.config();
  const bool has_rope = config.integer("qk_rope_head_dim", defaults.rope) != 0;
  sizes_ = {
      .queries = config.is_null("q_lora_rank") ? 0 : config.count("q_lora_rank", defaults.queries),
      .kv = config.count("kv_lora_rank", defaults.kv),
      .nope = count_head_features(config, "qk_nope_head_dim", defaults.nope),
      .rope = has_rope ? count_head_features(config, "qk_rope_head_dim", defaults.rope) : 0,
      .values = count_head_features(config, "v_head_dim", defaults.values)};
  AttentionOp& attention = decoder.attention;
  attention.is_latent = true;
  attention.kv_heads = attention.heads;
  attention.head_size = sizes_.nope + sizes_.rope;
  attention.value_size = sizes_.values;
  attention.score_scale = static_cast<float>(1 / std::sqrt(attention.head_size));
}

void LatentAttention::rotate(const RopeStyle& style) {
  const Fields& config = decoder_.config();
  AttentionOp& attention = decoder_.attention;
  Rope& rope = attention.rope.emplace(read_rope(
      config, style.default_share ? attention.head_size : sizes_.rope, style, decoder_.model));
  if (2 * std::ssize(rope.frequencies) != sizes_.rope)
    mark_unsupported(config, "qk_rope_head_dim", "is not what RoPE rotates", decoder_.model);
  rope.offset = sizes_.nope;
  const double gain = rope_score_gain(config, style, decoder_.model);
  attention.score_scale = static_cast<float>(gain / std::sqrt(attention.head_size));
}

void LatentAttention::read_indexer(Index default_heads, const std::vector<bool>& attends) {
  const Fields& config = decoder_.config();
  if (sizes_.queries == 0)
    throw config.error("q_lora_rank", "is null, and the indexer reads that latent", kWrongConfig);
  DsaShape& shape =
      indexer.emplace(DsaShape{.heads = count_heads(config, "index_n_heads", default_heads),
                               .head_size = count_head_features(config, "index_head_dim", 128),
                               .budget = config.count("index_topk", 2048),
                               .rope = decoder_.attention.rope});
  if (shape.rope) shape.rope->offset = 0;
  if (shape.head_size < sizes_.rope)
    throw config.error("index_head_dim", "is less than 'qk_rope_head_dim'", kWrongConfig);
  const std::vector<bool> takes = read_shared_indexers(decoder_);
  shape.sharing.resize(decoder_.blocks() + 1);
  std::optional<Index> chooser;
  for (Index i = 0; i < decoder_.blocks(); ++i) {
    if (!attends[i]) continue;
    if (!takes[i]) {
      chooser = i;
      continue;
    }
    if (!chooser)
      throw config.error("indexer_types", "starts with a layer that has no indexer", kWrongConfig);
    shape.sharing[*chooser] = Sharing::kKeeps;
    shape.sharing[i] = Sharing::kTakes;
  }
}

IndexerSpec LatentAttention::add_indexer(BlockSpec& block, const DsaShape& shape,
                                         Sharing sharing) const {
  IndexerSpec spec{.heads = shape.heads,
                   .kept = shape.budget / shape.pool,
                   .keys = {.rate = shape.pool},
                   .sharing = sharing};
  if (sharing == Sharing::kTakes) return spec;
  const std::string prefix = block.prefix + "self_attn.indexer.";
  const Index hidden = decoder_.model.hidden;
  const Index size = shape.head_size;
  Site& first = block.sites.end()[-2];
  spec.keys.values = first.store({prefix + "wk", size, hidden}, kSpare);
  spec.weights = first.store({prefix + "weights_proj", shape.heads, hidden}, kSpare + 1);
  spec.queries =
      block.sites.back().store({prefix + "wq_b", shape.heads * size, sizes_.queries}, kSpare + 2);
  spec.keys.token_norm = {prefix + "k_norm", size, 1e-6F, true};
  spec.rope = spec.keys.rope = shape.rope;
  if (const std::string gate = prefix + "index_kpool_compress_gate"; shape.pool > 1) {
    spec.keys.gates = first.store(
        {.module = gate, .rows = size, .columns = hidden, .weight_suffix = ""}, kSpare + 3);
    spec.keys.bias = {prefix + "index_kpool_compress_ape", {shape.pool, size}};
  }
  return spec;
}

void LatentAttention::add(BlockSpec& block, Index number) const {
  AttentionOp op = decoder_.attention_of(block);
  const std::string prefix = op.module + ".";
  const Index hidden = decoder_.model.hidden;
  const Index queries = op.heads * op.head_size;
  Site& first =
      block.sites.emplace_back(Site{.norm = decoder_.input_norm(block), .then = StoreOp()});
  if (sizes_.queries > 0) {
    first.store({prefix + "q_a_proj", sizes_.queries, hidden, has_bias_}, kQueryLatent);
  } else {
    first.store({prefix + "q_proj", queries, hidden}, kInner);
  }
  first.store({prefix + "kv_a_proj_with_mqa", sizes_.kv + sizes_.rope, hidden, has_bias_},
              kKvLatent);
  if (sizes_.queries > 0) {
    block.sites.push_back(
        {kQueryLatent, NormSpec{prefix + "q_a_layernorm", sizes_.queries, epsilon}, {}, StoreOp()});
    block.sites.back().store({prefix + "q_b_proj", queries, sizes_.queries}, kInner);
  }
  if (indexer) op.indexer = add_indexer(block, *indexer, indexer->sharing.at(number));

  // The one layer gives each head its own part of its key, and then its value.
  const Index step = sizes_.nope + sizes_.values;
  op.queries = RowSource::of_value(kInner, queries);
  op.keys = RowSource::of_layer(0, op.heads * sizes_.nope).in_runs(sizes_.nope, step);
  op.values =
      RowSource::of_layer(0, op.heads * sizes_.values, sizes_.nope).in_runs(sizes_.values, step);
  if (sizes_.rope > 0) op.common_key = RowSource::of_value(kKvLatent, sizes_.rope, sizes_.kv);
  add_attention(block, NormSpec{prefix + "kv_a_layernorm", sizes_.kv, epsilon},
                {{prefix + "kv_b_proj", op.heads * step, sizes_.kv}}, op,
                {prefix + "o_proj", hidden, op.heads * sizes_.values, has_bias_}, decoder_.add);
  block.sites.end()[-2].input = kKvLatent;
}

}  // namespace shardpress
