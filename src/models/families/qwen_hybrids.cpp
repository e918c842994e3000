// Qwen's hybrids of gated delta nets and gated attention: Qwen3-Next, Qwen3.5, and Qwen4's preview,
// which adds residual streams, an indexer and n-gram embeddings.
#include <fmt/format.h>

#include "models/families/qwen.h"
#include "models/scan_layers.h"
#include "models/streams.h"

namespace shardpress {
namespace {

Variant hybrid_variant(const Fields& config, Index kv_heads, double rotated) {
  const bool bias = config.flag("attention_bias", false);
  return {.default_context = 32768,
          .default_kv_heads = kv_heads,
          .default_head_size = 256,
          .width_key = config.has("intermediate_size") ? "intermediate_size" : nullptr,
          .rope = RopeStyle{.default_share = rotated},
          .gain_offset = 1,
          .qkv_bias = bias,
          .output_bias = bias,
          .head_norms = HeadNorms::kEach,
          .gated_queries = true};
}

std::vector<bool> linear_blocks(Decoder& decoder) {
  decoder.assume("attn_output_gate", true);
  const Index period = decoder.config().count("full_attention_interval", 4);
  return decoder.blocks_of_type("layer_types", "linear_attention", "full_attention",
                                [&](Index i) { return (i + 1) % period != 0; });
}

PredictionNames prediction_names(const char* projection) {
  return {"mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", projection};
}

Architecture describe_hybrid(const Fields& config, const TensorNames& tensors, bool is_fused,
                             const std::optional<QwenExperts>& experts) {
  Variant variant = hybrid_variant(config, experts ? 2 : 4, 0.25);
  if (!experts) variant.width_key = "intermediate_size";
  Decoder decoder(config, tensors, variant);
  if (!is_fused) decoder.assume("norm_topk_prob", true);
  if (config.text("output_gate_type", "") != "swish") decoder.assume("output_gate_type", "silu");
  std::vector<bool> is_linear = linear_blocks(decoder);
  is_linear.push_back(false);
  decoder.add_prediction_block(prediction_names("mtp.fc"));
  for (Index i = 0; i < std::ssize(decoder.model.blocks); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    is_linear[i] ? add_gated_delta_net(decoder, block, is_fused) : decoder.add_attention(block);
    experts ? add_qwen_experts(decoder, block, i, *experts) : decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

constexpr QwenExperts kManyExperts{512, 512, 10, true, 512};

Architecture describe_qwen3_next(const Fields& config, const TensorNames& tensors) {
  return describe_hybrid(config, tensors, true, kManyExperts);
}

Architecture describe_qwen3_5(const Fields& config, const TensorNames& tensors) {
  return describe_hybrid(config, tensors, false, std::nullopt);
}

Architecture describe_qwen3_5_moe(const Fields& config, const TensorNames& tensors) {
  return describe_hybrid(config, tensors, false, QwenExperts{512, 256, 8, true, 512});
}

NormSpec streams_norm(const Decoder& decoder, const Streams& streams, const std::string& module) {
  NormSpec norm = decoder.norm({}, module, streams.count() * decoder.model.hidden);
  norm.groups = streams.count();
  return norm;
}

ReadStreamsOp by_low_rank(const Decoder& decoder, const Streams& streams, const std::string& module,
                          bool writes = true) {
  const Index features = streams.count() * decoder.model.hidden;
  const Index rank = decoder.config().count("hc_lowrank", 320);
  ReadStreamsOp::LowRank mixer{{module + ".input_mix_weight_down.weight", {rank, features}},
                               {module + ".input_mix_weight_up.weight", {features, rank}}};
  if (writes) mixer.writing = {module + ".block_inject_weight.weight", {streams.count(), features}};
  return {streams.count(), streams_norm(decoder, streams, module + ".hc_norm"), mixer};
}

void add_indexed_attention(Decoder& decoder, BlockSpec& block) {
  const Fields& config = decoder.config();
  const Index heads = count_heads(config, "indexer_n_heads");
  const Index size =
      config.count_up_to(limits::kHeadSize, "features in a head", "indexer_head_dim");
  const Index rate = config.count("indexer_compress_ratio");
  check_divides(config, "indexer_compress_ratio", rate, config.count("indexer_budget"),
                "'indexer_budget'");
  AttentionOp op = decoder.attention_of(block);
  const Rope& rope = op.rope.value();
  if (2 * std::ssize(rope.frequencies) > size)
    throw config.error("indexer_head_dim", "is less than what RoPE rotates", kWrongConfig);
  op.indexer = {.heads = heads,
                .kept = config.count("indexer_budget") / rate,
                .queries = RowSource::of_layer(0, heads * size),
                .keys = {.values = RowSource::of_layer(0, size, heads * size),
                         .rate = rate,
                         .norm = decoder.norm(block, "self_attn.indexer.k_layernorm", size),
                         .rope = rope.spaced(rate)},
                .query_norm = decoder.norm(block, "self_attn.indexer.q_layernorm", size),
                .rope = rope};
  decoder.add_attention(
      block, op,
      {{op.module + ".indexer.index_qk_proj", (heads + 1) * size, decoder.model.hidden}});
}

// The table's rows are a sum of primes, so its shards are taken as they are found.
std::vector<TensorShape> find_shards(const TensorNames& tensors, const std::string& module,
                                     Index columns) {
  std::vector<TensorShape> shards;
  const auto take = [&](const std::string& name) {
    if (tensors.shapes == nullptr || !tensors.shapes->contains(name) ||
        tensors.shapes->at(name).empty())
      return false;
    shards.push_back({name, {tensors.shapes->at(name).front(), columns}});
    return true;
  };
  for (bool has_more = !take(module + ".weight"); has_more;)
    has_more = take(fmt::format("{}.shard_{}.weight", module, shards.size()));
  if (shards.empty()) shards.push_back({module + ".shard_0.weight", {1, columns}});
  return shards;
}

void add_ngrams(const Decoder& decoder, const TensorNames& tensors, const Streams& streams,
                BlockSpec& block) {
  const Fields& config = decoder.config();
  const Index hidden = decoder.model.hidden;
  const Index width = config.count("ple_embed_dim", hidden);
  const Index length = count_head_features(config, "ngram_size", 3);
  if (length < 2) throw config.error("ngram_size", "is less than 2", kWrongConfig);
  const Index heads = (length - 1) * count_heads(config, "heads_per_ngram", 8);
  check_divides(config, "heads_per_ngram", heads, width, "'ple_embed_dim'");
  const Index separator = config.is_list("eos_token_id") && config.has_content("eos_token_id")
                              ? config.sizes("eos_token_id").front()
                              : config.integer("eos_token_id");
  if (separator < 0 || separator >= decoder.model.vocabulary)
    throw config.error("eos_token_id", "is not in the vocabulary", kWrongConfig);
  const std::string prefix = block.prefix + "ple.";
  const std::string table = prefix + "ple_embedding.";
  block.append(NgramLookUpOp{find_shards(tensors, table + "ngram_embedding", width / heads),
                             {table + "layer_multipliers", {length}},
                             {table + "ngram_heads_vocab_sizes", {heads}},
                             {table + "ngram_heads_offsets", {heads}},
                             separator,
                             kSpare + 1});
  const Index features = streams.count() * hidden;
  const auto norm = [&](const char* name) { return streams_norm(decoder, streams, prefix + name); };
  const TensorShape filters{prefix + "conv1d.weight",
                            {features, 1, count_head_features(config, "ple_conv_kernel_size", 4)}};
  block.sites.push_back(
      {kSpare + 1,
       {},
       {{prefix + "key_proj", features, width}, {prefix + "value_proj", hidden, width}},
       NgramGateOp{streams.count(),
                   norm("norm_key"),
                   norm("norm_query"),
                   norm("norm_conv"),
                   {.weight = filters, .dilation = length}}});
}

Architecture describe_qwen4(const Fields& config, const TensorNames& tensors) {
  Variant variant = hybrid_variant(config, 2, 1);
  variant.has_input_norms = false;
  Decoder decoder(config, tensors, variant);
  Architecture& model = decoder.model;
  const Streams streams(decoder, "hc_count");
  const Activation gate =
      read_activation(config, "output_gate_type", config.text("hidden_act", "silu"), model);
  const std::vector<bool> is_linear = linear_blocks(decoder);
  const std::vector<double> with_ngrams = config.numbers("ple_layer_ids");
  const auto fill = [&](Index i) {
    BlockSpec& block = model.blocks[i];
    if (i < decoder.blocks() && std::ranges::count(with_ngrams, static_cast<double>(i + 1)) > 0)
      add_ngrams(decoder, tensors, streams, block);
    streams.add_sublayer(
        block, by_low_rank(decoder, streams, block.prefix + "attn_hyper_connection"), [&] {
          i < decoder.blocks() && is_linear[i] ? add_gated_delta_net(decoder, block, false, gate)
                                               : add_indexed_attention(decoder, block);
        });
    streams.add_sublayer(block,
                         by_low_rank(decoder, streams, block.prefix + "mlp_hyper_connection"),
                         [&] { add_qwen_experts(decoder, block, i, kManyExperts); });
  };
  for (Index i = 0; i < decoder.blocks(); ++i) fill(i);
  model.blocks.back().append(
      by_low_rank(decoder, streams, decoder.root + "hyper_connection_mixer", false));
  model.has_final_norm = false;
  if (streams.add_prediction_block(prediction_names("mtp.fc_embedding"), "mtp.fc_hidden",
                                   streams.count() * model.hidden) != nullptr)
    fill(decoder.blocks());
  return std::move(model);
}

constexpr std::array<std::string_view, 3> kQwen4Dense{"indexer.index_qk_proj", "ple.key_proj",
                                                      "ple.value_proj"};

}  // namespace

extern const Family kQwen3Next{"qwen3_next", describe_qwen3_next};
extern const Family kQwen35{"qwen3_5", describe_qwen3_5};
extern const Family kQwen35Moe{"qwen3_5_moe", describe_qwen3_5_moe};
extern const Family kQwen4{"qwen4_exp", describe_qwen4, {}, kQwen4Dense};

}  // namespace shardpress
