// DeepSeek-V3 and the families that follow it: MLA, and experts that are chosen by sigmoids.
#include "models/latent_attention.h"

namespace shardpress {
namespace {

struct DeepseekLike {
  Index context;
  double epsilon;
  LatentDefaults latents;
  MixtureDefaults mixture;
  Index dense_blocks;
  /// The heads of its indexer; 0 if it has none.
  Index index_heads = 0;
  /// Whether the indexer rotates neighbouring pairs, as attention does.
  bool index_interleaves = false;
  /// Whether the latents' norms take the config's epsilon, as in GLM's engines.
  bool norms_latents_alike = false;
};

bool interleaves_rope(const Fields& config) {
  return config.flag("rope_interleave", !config.is_null("rope_interleave"));
}

void add_latent_blocks(Decoder& decoder, const LatentAttention& attention,
                       const MixtureShape& shape, Index dense_blocks) {
  const Fields& config = decoder.config();
  if (config.count("moe_layer_freq", 1) != 1)
    mark_unsupported(config, "moe_layer_freq", "is not 1", decoder.model);
  const Index first_sparse = config.integer("first_k_dense_replace", dense_blocks);
  const std::vector<bool> is_sparse =
      decoder.sparse_blocks([&](Index i) { return i >= first_sparse; });
  const auto fill = [&](BlockSpec& block, Index number, bool has_experts) {
    attention.add(block, number);
    if (!has_experts) return decoder.add_mlp(block);
    decoder.add_mixture(block, shape);
  };
  for (Index i = 0; i < decoder.blocks(); ++i) fill(decoder.model.blocks[i], i, is_sparse[i]);
  if (BlockSpec* block = decoder.add_prediction_block(decoder.one_more_block()))
    fill(*block, decoder.blocks(), decoder.has(block->prefix + "mlp.gate.weight"));
}

// These heads have sizes of their own, and some configs give 0 for the usual one.
Variant latent_variant(Index context, double epsilon) {
  return {
      .default_context = context, .default_epsilon = epsilon, .head_size_key = nullptr, .rope = {}};
}

Architecture describe_like_deepseek(const Fields& config, const TensorNames& tensors,
                                    const DeepseekLike& family) {
  Decoder decoder(config, tensors, latent_variant(family.context, family.epsilon));
  decoder.assume("scoring_func", "sigmoid");
  LatentAttention attention(decoder, family.latents);
  if (family.norms_latents_alike) attention.epsilon = decoder.model.final_norm.epsilon;
  attention.rotate({.interleaved = interleaves_rope(config)});
  if (family.index_heads > 0) {
    decoder.assume("rope_interleave", true);
    decoder.assume("indexer_rope_interleave", family.index_interleaves);
    attention.read_indexer(family.index_heads, std::vector(decoder.blocks(), true));
    attention.indexer.value().rope.value().interleaved = family.index_interleaves;
  }
  add_latent_blocks(decoder, attention, read_deepseek_mixture(decoder, family.mixture),
                    family.dense_blocks);
  return std::move(decoder.model);
}

constexpr LatentDefaults kV3Latents{1536, 512, 128, 64, 128};
constexpr MixtureDefaults kV3Mixture{2048, 256, 8, 2.5, 8, 4};

Architecture describe_deepseek(const Fields& config, const TensorNames& tensors) {
  return describe_like_deepseek(config, tensors, {4096, 1e-6, kV3Latents, kV3Mixture, 3});
}

Architecture describe_deepseek_v32(const Fields& config, const TensorNames& tensors) {
  return describe_like_deepseek(config, tensors, {163840, 1e-6, kV3Latents, kV3Mixture, 3, 64});
}

Architecture describe_glm_moe_dsa(const Fields& config, const TensorNames& tensors) {
  return describe_like_deepseek(
      config, tensors,
      {202752, 1e-5, {2048, 512, 192, 64, 256}, {2048, 256, 8, 2.5}, 3, 32, true, true});
}

Architecture describe_glm4_moe_lite(const Fields& config, const TensorNames& tensors) {
  return describe_like_deepseek(
      config, tensors,
      {202752, 1e-5, {768, 512, 192, 64, 256}, {1536, 64, 4, 1.8}, 1, 0, false, true});
}

Architecture describe_mistral4(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, latent_variant(1048576, 1e-6));
  decoder.assume("scoring_func", "softmax");
  LatentAttention attention(decoder, {1024, 256, 64, 64, 128});
  const RopeStyle style{
      .default_share =
          config.number("qk_rope_head_dim", 64) / static_cast<double>(decoder.attention.head_size),
      .interleaved = interleaves_rope(config),
      .default_settings = R"({"rope_type": "yarn", "rope_theta": 1e4, "factor": 128,
          "original_max_position_embeddings": 8192, "mscale": 1, "mscale_all_dim": 1,
          "llama_4_scaling_beta": 0.1})"};
  attention.rotate(style);
  decoder.attention.temperature = read_temperature(config, style);
  MixtureShape shape = read_deepseek_mixture(decoder, {2048, 128, 4, 1});
  shape.rule.scoring = Scoring::kSoftmax;
  shape.bias = nullptr;
  add_latent_blocks(decoder, attention, shape, 0);
  return std::move(decoder.model);
}

// The indexer's choice is sensitive, and its layers are small.
constexpr std::array<std::string_view, 1> kIndexerQueries{"indexer.wq_b"};
constexpr std::array<std::string_view, 2> kLatentInputs{"q_a_proj", "kv_a_proj_with_mqa"};

}  // namespace

extern const Family kDeepseek{"deepseek_v3", describe_deepseek};
extern const Family kKimiK2{"kimi_k2", describe_deepseek, {}, kLatentInputs};
extern const Family kDeepseekV32{"deepseek_v32", describe_deepseek_v32, {}, kIndexerQueries};
extern const Family kGlmMoeDsa{"glm_moe_dsa", describe_glm_moe_dsa, {}, kIndexerQueries};
extern const Family kGlm4MoeLite{"glm4_moe_lite", describe_glm4_moe_lite};
extern const Family kMistral4{"mistral4", describe_mistral4};

}  // namespace shardpress
