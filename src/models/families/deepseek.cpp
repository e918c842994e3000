// DeepSeek-V3: MLA, and experts that are chosen by group.

#include <cmath>

#include "models/decoder.h"

namespace shardpress {
namespace {

constexpr ValueId kQueryLatent = 2;
constexpr ValueId kKvLatent = 3;
// The latents' norms disregard the config's epsilon.
constexpr float kLatentEpsilon = 1e-6F;

struct Latents {
  /// 0 if the queries have no latent.
  Index queries;
  Index kv;
  /// The RoPE dimensions at the end of a key, which all heads share.
  Index rope;
  bool has_bias;
};

void add_mla(const Decoder& decoder, const Latents& latents, BlockSpec& block) {
  AttentionOp attention = decoder.attention;
  attention.module = block.prefix + "self_attn";
  const std::string prefix = attention.module + ".";
  const Index hidden = decoder.model.hidden;
  const Index queries = attention.heads * attention.head_size;
  const NormSpec norm = decoder.norm(block, "input_layernorm");
  const LinearSpec kv_a{prefix + "kv_a_proj_with_mqa", latents.kv + latents.rope, hidden,
                        latents.has_bias};
  if (latents.queries > 0) {
    const LinearSpec q_a{prefix + "q_a_proj", latents.queries, hidden, latents.has_bias};
    block.sites = {{kResidual, norm, {q_a, kv_a}, StoreOp{{kQueryLatent, kKvLatent}}},
                   {kQueryLatent,
                    NormSpec{prefix + "q_a_layernorm", latents.queries, kLatentEpsilon},
                    {{prefix + "q_b_proj", queries, latents.queries}},
                    StoreOp{{kInner}}}};
  } else {
    const LinearSpec q{prefix + "q_proj", queries, hidden};
    block.sites = {{kResidual, norm, {q, kv_a}, StoreOp{{kInner, kKvLatent}}}};
  }
  const Index expanded = attention.head_size - latents.rope + attention.value_size;
  add_attention(
      block, {prefix + "kv_a_layernorm", latents.kv, kLatentEpsilon},
      {{prefix + "kv_b_proj", attention.heads * expanded, latents.kv}}, attention,
      {prefix + "o_proj", hidden, attention.heads * attention.value_size, latents.has_bias});
  block.sites.end()[-2].input = kKvLatent;
}

MixtureShape read_deepseek_mixture(const Fields& config) {
  return {.width = config.count("moe_intermediate_size", 2048),
          .experts = config.count("n_routed_experts", config.count("num_local_experts", 256)),
          .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 8)),
                   .sigmoid = true,
                   .groups = static_cast<int>(config.count("n_group", 8)),
                   .kept_groups = static_cast<int>(config.count("topk_group", 4)),
                   .normalizes = config.flag("norm_topk_prob", !config.is_null("norm_topk_prob")),
                   .scale = static_cast<float>(config.number("routed_scaling_factor", 2.5))},
          .shared_experts = config.is_null("n_shared_experts")
                                ? 0
                                : count_shared_experts(config, "n_shared_experts", 1)};
}

// The released model's own code reads these keys, and transformers assumes their values.
void check_assumptions(const Fields& config, Architecture& model) {
  for (const auto& [key, assumed] :
       {std::pair{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}}) {
    const std::string value = config.text(key, assumed);
    if (value != assumed) mark_unsupported(config, key, "is '" + value + "'", model);
  }
  if (config.count("moe_layer_freq", 1) != 1)
    mark_unsupported(config, "moe_layer_freq", "is not 1", model);
}

Architecture describe_deepseek(const Fields& config, const TensorNames& tensors) {
  const Latents latents{
      .queries = config.is_null("q_lora_rank") ? 0 : config.count("q_lora_rank", 1536),
      .kv = config.count("kv_lora_rank", 512),
      .rope = count_head_features(config, "qk_rope_head_dim", 64),
      .has_bias = config.flag("attention_bias", false)};
  Decoder decoder(config, tensors,
                  {.default_context = 4096, .default_head_size = latents.rope, .rope = {}});
  Architecture& model = decoder.model;
  AttentionOp& attention = decoder.attention;
  const Index nope = count_head_features(config, "qk_nope_head_dim", 128);
  attention.is_latent = true;
  attention.kv_heads = attention.heads;
  attention.head_size = nope + latents.rope;
  attention.value_size = count_head_features(config, "v_head_dim", 128);
  attention.rope = read_rope(
      config, latents.rope,
      {.interleaved = config.flag("rope_interleave", !config.is_null("rope_interleave"))}, model);
  attention.rope->offset = nope;
  attention.score_scale =
      static_cast<float>(rope_score_gain(config) / std::sqrt(attention.head_size));
  check_assumptions(config, model);

  const MixtureShape shape = read_deepseek_mixture(config);
  const Index first_mixed = config.integer("first_k_dense_replace", 3);
  for (Index i = 0; i < std::ssize(model.blocks); ++i) {
    BlockSpec& block = model.blocks[i];
    add_mla(decoder, latents, block);
    if (i >= first_mixed) {
      decoder.add_mixture(block, shape).bias = {block.prefix + "mlp.gate.e_score_correction_bias",
                                                {shape.experts}};
    } else {
      decoder.add_mlp(block);
    }
  }
  return std::move(model);
}

}  // namespace

extern const Family kDeepseek{"deepseek_v3", describe_deepseek};

}  // namespace shardpress
