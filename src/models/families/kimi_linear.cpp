// Hybrids of Kimi's delta attention and MLA without RoPE: Kimi Linear, and GLM-5.3-Flash, which
// adds residual streams and an indexer.
#include "models/latent_attention.h"
#include "models/scan_layers.h"
#include "models/streams.h"

namespace shardpress {
namespace {

Variant kda_variant(const Fields& config) {
  return {.default_context = config.count("model_max_length", 1048576),
          .default_epsilon = 1e-5,
          .head_size_key = nullptr,
          .rope = {}};
}

Architecture describe_kimi_linear(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, kda_variant(config));
  decoder.assume("mla_use_nope", true);
  decoder.assume("moe_router_activation_func", "sigmoid");
  const LatentAttention attention(decoder, {0, 512, 128, 64, 128});
  KdaShape kda(config, 32);
  kda.rates = {1, 1, kda.heads, 1};
  const Fields nested = config.object("linear_attn_config");
  const std::vector<double> listed = nested.numbers("kda_layers");
  const std::vector<bool> is_linear =
      decoder.blocks_of_type("layer_types", "linear_attention", "full_attention", [&](Index i) {
        return nested.has("kda_layers") ? std::ranges::count(listed, static_cast<double>(i + 1)) > 0
                                        : i == 0 || i % 4 != 0;
      });
  const Index first_sparse = config.integer("first_k_dense_replace", 1);
  const std::vector<bool> is_sparse =
      decoder.sparse_blocks([&](Index i) { return i >= first_sparse; });
  MixtureShape shape = read_deepseek_mixture(decoder, {1024, 256, 8, 2.446});
  shape.expert.names = {"block_sparse_moe", "w1", "w3", "w2"};
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    is_linear[i] ? add_kimi_delta_attention(decoder, block, kda) : attention.add(block, i);
    if (is_sparse[i]) {
      decoder.add_mixture(block, shape);
      continue;
    }
    decoder.mlp.names.mixture =
        decoder.pick(block.prefix, {"mlp", "block_sparse_moe"}, ".up_proj.weight");
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

float read_lower_bound(const Fields& config) {
  const Fields nested = config.object("linear_attn_config");
  const bool is_unbounded =
      nested.is_null("gate_lower_bound") ||
      (!nested.has("gate_lower_bound") && config.is_null("linear_lower_bound"));
  if (is_unbounded)
    return config.has("linear_attn_config") && nested.flag("safe_gate", true) ? -5 : 0;
  return static_cast<float>(
      nested.number("gate_lower_bound", config.number("linear_lower_bound", -5)));
}

Architecture describe_glm5_next(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, kda_variant(config));
  decoder.assume("hidden_act", "silu");
  decoder.assume("scoring_func", "sigmoid");
  decoder.assume("index_kpool_always_select_tail", true);
  const Streams streams(decoder, "hc_mult");
  const std::vector<bool> attends = decoder.blocks_of_type(
      "layer_types", "full_attention", "linear_attention", [](Index i) { return i % 4 == 3; });
  LatentAttention attention(decoder, {1536, 512, 256, 0, 256});
  if (config.integer("qk_rope_head_dim", 0) != 0)
    mark_unsupported(config, "qk_rope_head_dim", "is not 0", decoder.model);
  attention.epsilon = decoder.model.final_norm.epsilon;
  attention.read_indexer(32, attends);
  DsaShape& indexer = attention.indexer.value();
  indexer.pool = config.count("index_kpool", 16);
  check_divides(config, "index_kpool", indexer.pool, indexer.budget, "'index_topk'");
  KdaShape kda(config, 64);
  kda.decay_rule.lower_bound = read_lower_bound(config);

  const std::vector<bool> is_sparse = decoder.sparse_blocks([](Index i) { return i >= 3; });
  MixtureShape shape = read_deepseek_mixture(decoder, {2048, 288, 8, 2.5});
  decoder.mlp.clamping.limit = read_cap(config, "swiglu_limit", 10);
  shape.expert.clamping = shape.shared.clamping = decoder.mlp.clamping;
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    streams.add_sublayer(block, streams.by_sinkhorn(block.prefix + "hc_attn_"), [&] {
      attends[i] ? attention.add(block, i) : add_kimi_delta_attention(decoder, block, kda);
    });
    streams.add_sublayer(block, streams.by_sinkhorn(block.prefix + "hc_ffn_"), [&] {
      if (!is_sparse[i]) return decoder.add_mlp(block);
      decoder.add_mixture(block, shape);
    });
  }
  const float mean = 1 / static_cast<float>(streams.count());
  for (Index i = 0; i < streams.count(); ++i)
    decoder.model.blocks.back().append(AddOp{stream_value(i), {.scale = mean, .replaces = i == 0}});
  // The prediction layer has one stream.
  decoder.add.into = kResidual;
  if (BlockSpec* block = decoder.add_prediction_block(decoder.one_more_block())) {
    attention.add(*block, decoder.blocks());
    decoder.add_mixture(*block, shape);
  }
  return std::move(decoder.model);
}

constexpr std::array<std::string_view, 2> kGlm5NextDense{"self_attn", "shared_experts"};

}  // namespace

extern const Family kKimiLinear{"kimi_linear", describe_kimi_linear};
extern const Family kGlm5Next{"glm5_next", describe_glm5_next, {}, kGlm5NextDense};

}  // namespace shardpress
