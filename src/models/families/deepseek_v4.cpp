// DeepSeek-V4: several residual streams, and attention over a window and pooled keys, with one
// vector as every head's key and value.
#include <fmt/format.h>

#include "models/streams.h"

namespace shardpress {
namespace {

/// Each block's rate of pooling, and whether an indexer chooses among the entries.
struct Pooling {
  Index rate = 0;
  bool is_indexed = false;
};

std::vector<Pooling> read_poolings(Decoder& decoder) {
  const Fields& config = decoder.config();
  constexpr const char* kSparse = "compressed_sparse_attention";
  constexpr const char* kHeavy = "heavily_compressed_attention";
  const Fields rates = config.object("compress_rates");
  const Pooling sparse{config.count("compress_rate_csa", rates.count(kSparse, 4)), true};
  const Pooling heavy{config.count("compress_rate_hca", rates.count(kHeavy, 128))};
  const std::vector<std::string> types = config.texts("layer_types");
  const std::vector<double> ratios = numbers_by_block(decoder, "compress_ratios");
  if (!types.empty() && std::ssize(types) < decoder.blocks())
    throw config.error("layer_types", "does not have one entry for each layer", kWrongConfig);
  const std::map<std::string, Pooling> known{{kSparse, sparse},         {"4", sparse},
                                             {kHeavy, heavy},           {"128", heavy},
                                             {"sliding_attention", {}}, {"0", {}}};
  std::vector<Pooling> poolings;
  for (Index i = 0; i < decoder.blocks(); ++i) {
    std::string type = i > 2 && i % 2 == 1 ? kSparse : kHeavy;
    if (!ratios.empty()) type = fmt::format("{}", ratios[i]);
    if (!types.empty()) type = types[i];
    if (!known.contains(type))
      mark_unsupported(config, types.empty() ? "compress_ratios" : "layer_types",
                       "holds '" + type + "'", decoder.model);
    poolings.push_back(known.contains(type) ? known.at(type) : Pooling());
  }
  return poolings;
}

// Blocks that pool have a base of their own, and only they are scaled.
Rope read_v4_rope(Decoder& decoder, bool pools) {
  const Fields& config = decoder.config();
  const Index size = decoder.attention.head_size;
  const char* key = config.has_content("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Fields given = config.object(key);
  const bool is_by_kind = given.has("main") && given.has("compress");
  const Fields settings = is_by_kind || !pools ? given.object(pools ? "compress" : "main") : given;
  const RopeStyle style{
      .default_base = pools ? config.positive("compress_rope_theta", 160000)
                            : config.positive("rope_theta", 1e4),
      .default_share = config.has("qk_rope_head_dim")
                           ? config.number("qk_rope_head_dim") / static_cast<double>(size)
                           : 0.125,
      .interleaved = true,
      .disregards_base = !is_by_kind};
  Rope rope = read_rope(config, key, settings, size, style, decoder.model);
  if (!is_by_kind && !settings.has("attention_factor")) rope.amplitude = 1;
  return rope;
}

Rope at_end_of(Rope rope, Index head_size) {
  rope.offset = head_size - 2 * std::ssize(rope.frequencies);
  return rope;
}

class V4Attention {
 public:
  explicit V4Attention(Decoder& decoder)
      : decoder_(decoder),
        latent_(decoder.config().count("q_lora_rank", 1024)),
        groups_(count_heads(decoder.config(), "o_groups", 8)),
        output_rank_(decoder.config().count("o_lora_rank", 1024)),
        index_size_(count_head_features(decoder.config(), "index_head_dim", 128)),
        ropes_{read_v4_rope(decoder, false), read_v4_rope(decoder, true)} {
    const Fields& config = decoder.config();
    AttentionOp& op = decoder.attention;
    check_divides(config, "o_groups", groups_, op.heads * op.head_size,
                  "the features of all heads");
    if (at_end_of(ropes_.back(), index_size_).offset < 0)
      throw config.error("index_head_dim", "is less than what RoPE rotates", kWrongConfig);
    if (op.kv_heads != 1)
      mark_unsupported(config, "num_key_value_heads", "is not 1", decoder.model);
    op.window = config.count("sliding_window", 128);
    op.is_latent = true;
    op.query_norm = decoder.bare_norm(op.head_size);
  }

  void add(BlockSpec& block, Pooling pooling) const {
    AttentionOp op = decoder_.attention_of(block, "attn");
    const std::string prefix = op.module + ".";
    const Index hidden = decoder_.model.hidden;
    const Index features = op.heads * op.head_size;
    op.rope = at_end_of(ropes_.at(pooling.rate > 0 ? 1 : 0), op.head_size);
    op.sinks = {prefix + "attn_sink", {op.heads}};
    op.key_norm = decoder_.norm(
        block, decoder_.pick(block.prefix, {"attn.kv_norm", "attn.norm"}, ".weight"), op.head_size);

    Site first{.norm = decoder_.norm(block, "attn_norm"), .then = StoreOp()};
    first.store({prefix + "wq_a", latent_, hidden}, kQueryLatent);
    op.keys = first.store({prefix + "wkv", op.head_size, hidden}, kSpare);
    op.queries = RowSource::of_layer(0, features);
    std::vector<LinearSpec> of_latent{{prefix + "wq_b", features, latent_}};
    if (pooling.rate > 0)
      op.pooled = add_compressor(first, prefix + "compressor.", pooling, op.head_size, kSpare + 1);
    if (pooling.is_indexed) {
      const Index heads = count_heads(decoder_.config(), "index_n_heads", 64);
      op.indexer = {
          .heads = heads,
          .kept = decoder_.config().count("index_topk", 512),
          .queries = RowSource::of_layer(1, heads * index_size_),
          .weights = first.store({prefix + "indexer.weights_proj", heads, hidden}, kSpare + 3),
          .keys = add_compressor(first, prefix + "indexer.compressor.", pooling, index_size_,
                                 kSpare + 4),
          .rope = at_end_of(ropes_.back(), index_size_)};
      of_latent.push_back({prefix + "indexer.wq_b", heads * index_size_, latent_});
    }
    block.sites.push_back(std::move(first));
    block.sites.push_back(
        {kQueryLatent, decoder_.norm(block, "attn.q_norm", latent_), of_latent, op});
    block.sites.push_back({.input = kInner, .then = StoreOp(), .groups = groups_});
    block.sites.back().store({prefix + "wo_a", groups_ * output_rank_, features / groups_},
                             kSpare + 6);
    block.sites.push_back(
        {kSpare + 6, {}, {{prefix + "wo_b", hidden, groups_ * output_rank_}}, decoder_.add});
  }

 private:
  /// Its two layers are stored from `value` on.
  [[nodiscard]] PooledKeys add_compressor(Site& site, const std::string& prefix, Pooling pooling,
                                          Index size, ValueId value) const {
    const Index rows = (pooling.is_indexed ? 2 : 1) * size;
    const Index hidden = decoder_.model.hidden;
    return {.values = site.store({prefix + "wkv", rows, hidden}, value),
            .rate = pooling.rate,
            .gates = site.store({prefix + "wgate", rows, hidden}, value + 1),
            .bias = TensorShape{prefix + "ape", {pooling.rate, rows}},
            .overlaps = pooling.is_indexed,
            .norm = decoder_.norm({}, prefix + "norm", size),
            .rope = at_end_of(ropes_.back(), size).spaced(pooling.rate)};
  }

  const Decoder& decoder_;
  Index latent_;
  Index groups_;
  Index output_rank_;
  Index index_size_;
  /// For blocks that do not pool, and for those that do.
  std::array<Rope, 2> ropes_;
};

MixtureShape read_v4_mixture(Decoder& decoder) {
  const Fields& config = decoder.config();
  decoder.assume("norm_topk_prob", true);
  MixtureShape shape = read_deepseek_mixture(decoder, {2048, 256, 6, 1.5});
  const std::string scoring = config.text("scoring_func", "sqrtsoftplus");
  if (scoring != "sigmoid") {
    decoder.assume("scoring_func", "sqrtsoftplus");
    shape.rule.scoring = Scoring::kRootOfSoftplus;
  }
  shape.rule.groups = shape.rule.kept_groups = 1;
  shape.expert.names = {"ffn", "w1", "w3", "w2"};
  shape.expert.clamping.limit = read_cap(config, "swiglu_limit", 10);
  shape.shared = shape.expert;
  shape.shared.names.mixture = "shared_experts";
  shape.shared.bias = config.flag("mlp_bias", false);
  return shape;
}

Architecture describe_deepseek_v4(const Fields& config, const TensorNames& tensors) {
  // transformers saves some of the released names, and some of its own.
  const bool is_as_released = tensors.contains("embed.weight");
  Decoder decoder(
      config, tensors,
      {.default_context = 1048576,
       .default_kv_heads = 1,
       .default_head_size = 512,
       .width_key = nullptr,
       .rope = {},
       .names = {is_as_released ? "" : "model.",
                 is_as_released ? "embed.weight" : "embed_tokens.weight", "norm", "head.weight"}});
  const Streams streams(decoder, "hc_mult");
  const V4Attention attention(decoder);
  const std::vector<Pooling> poolings = read_poolings(decoder);
  MixtureShape shape = read_v4_mixture(decoder);
  const Index hashed = config.integer("num_hash_layers", 3);
  const std::vector<bool> hashes = decoder.blocks_of_type("mlp_layer_types", "hash_moe", "moe",
                                                          [&](Index i) { return i < hashed; });
  const auto fill = [&](BlockSpec& block, Pooling pooling, bool is_hashed) {
    streams.add_sublayer(block, streams.by_sinkhorn(block.prefix + "hc_attn_"),
                         [&] { attention.add(block, pooling); });
    streams.add_sublayer(block, streams.by_sinkhorn(block.prefix + "hc_ffn_"), [&] {
      shape.bias = is_hashed ? nullptr : "gate.bias";
      MixtureSpec& mixture = decoder.add_mixture(block, shape, "ffn_norm");
      if (is_hashed)
        mixture.hash_table = {block.prefix + "ffn.gate.tid2eid",
                              {decoder.model.vocabulary, shape.rule.top_k}};
    });
  };
  for (Index i = 0; i < decoder.blocks(); ++i)
    fill(decoder.model.blocks[i], poolings[i], hashes[i]);
  decoder.model.blocks.back().append(streams.by_sinkhorn(
      decoder.root + decoder.pick(decoder.root, {"hc_head_", "hc_head.hc_"}, "fn"), false));
  const PredictionNames names{.prefix = "mtp.0.", .projection = "mtp.0.e_proj"};
  if (BlockSpec* block = streams.add_prediction_block(names, "mtp.0.h_proj", decoder.model.hidden))
    fill(*block, {}, false);
  return std::move(decoder.model);
}

// vLLM multiplies by `wo_a` outside its linear kernels, as plain floats or in blocks of FP8.
constexpr std::array<std::string_view, 2> kDeepseekV4Dense{"wo_a", "indexer.wq_b"};

}  // namespace

extern const Family kDeepseekV4{"deepseek_v4", describe_deepseek_v4, {}, kDeepseekV4Dense};

}  // namespace shardpress
