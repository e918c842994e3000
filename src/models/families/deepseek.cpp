// DeepSeek-V3: latent attention, and experts that are chosen by group.

#include <cmath>
#include "models/families.h"

namespace shardpress {
namespace {

// These norms disregard the config's.
constexpr float kLatentEpsilon = 1e-6F;

struct Latents {
  /// 0 if the queries have no latent.
  Index queries;
  Index cache;
  /// The features at the end of a key that turn. All heads share them.
  Index turning;
  bool has_bias;
};

void describe_attention(const Architecture& model, const Latents& latents, BlockSpec& block) {
  const std::string prefix = block.attention_module + ".";
  const Index queries = model.heads * model.head_size;
  const Index expanded = model.heads * (model.head_size - latents.turning + model.value_size);
  std::vector<LinearSpec>& first = block.linears[kAttentionInput];
  if (latents.queries > 0) {
    first = {{prefix + "q_a_proj", latents.queries, model.hidden, latents.has_bias}};
    block.norms_before[kQueryLatent] = {prefix + "q_a_layernorm", latents.queries, false,
                                        kLatentEpsilon};
    block.linears[kQueryLatent] = {{prefix + "q_b_proj", queries, latents.queries}};
  } else {
    first = {{prefix + "q_proj", queries, model.hidden}};
  }
  first.push_back({prefix + "kv_a_proj_with_mqa", latents.cache + latents.turning, model.hidden,
                   latents.has_bias});
  block.norms_before[kCacheLatent] = {prefix + "kv_a_layernorm", latents.cache, false,
                                      kLatentEpsilon};
  block.linears[kCacheLatent] = {{prefix + "kv_b_proj", expanded, latents.cache}};
  block.linears[kAttentionOutput] = {
      {prefix + "o_proj", model.hidden, model.heads * model.value_size, latents.has_bias}};
}

MixtureShape read_mixture(const Fields& config, Index hidden) {
  return {.hidden = hidden,
          .width = config.count("moe_intermediate_size", 2048),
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

}  // namespace

Architecture describe_deepseek(const Fields& config, const TensorNames& tensors) {
  const Latents latents{
      .queries = config.is_null("q_lora_rank") ? 0 : config.count("q_lora_rank", 1536),
      .cache = config.count("kv_lora_rank", 512),
      .turning = count_head_features(config, "qk_rope_head_dim", 64),
      .has_bias = config.flag("attention_bias", false)};
  Architecture model = describe_like_llama(
      config, tensors, {.default_context = 4096, .default_head_size = latents.turning});
  model.kv_heads = model.heads;
  model.head_size = count_head_features(config, "qk_nope_head_dim", 128) + latents.turning;
  model.value_size = count_head_features(config, "v_head_dim", 128);
  describe_rope(config, latents.turning,
                {.interleaved = config.flag("rope_interleave", !config.is_null("rope_interleave"))},
                model);
  model.rope.value().offset = model.head_size - latents.turning;
  check_assumptions(config, model);

  const MixtureShape shape = read_mixture(config, model.hidden);
  const Index first_mixed = config.integer("first_k_dense_replace", 3);
  for (Index i = 0; i < std::ssize(model.blocks); ++i) {
    BlockSpec& block = model.blocks[i];
    describe_attention(model, latents, block);
    block.score_scale = static_cast<float>(rope_score_gain(config) / std::sqrt(model.head_size));
    if (i < first_mixed) continue;
    describe_mixture(config, tensors, shape, model, block).bias = {
        block.prefix + "mlp.gate.e_score_correction_bias", {shape.experts}};
  }
  return model;
}

}  // namespace shardpress
