// Granite's mixtures of experts. They multiply the embedding, attention's scores, each addition to
// the residual stream and the logits by constants.

#include "models/decoder.h"

namespace shardpress {
namespace {

Architecture describe_granite_moe(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = 2048, .qkv_bias = bias, .output_bias = bias});
  const auto multiplier = [&](const char* key) {
    return static_cast<float>(config.positive(key, 1));
  };
  Architecture& model = decoder.model;
  model.embedding_scale = multiplier("embedding_multiplier");
  model.logit_scale = 1 / multiplier("logits_scaling");
  decoder.attention.score_scale = multiplier("attention_multiplier");
  const float residual_scale = multiplier("residual_multiplier");

  // The releases have one more level in the router's name than transformers has in memory.
  const bool is_renamed =
      tensors.contains(model.blocks.front().prefix + "block_sparse_moe.router.weight");
  const MixtureShape shape{
      .width = decoder.width,
      .experts = config.count("num_local_experts", 8),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 2)),
               .scale = residual_scale},
      .names = {"block_sparse_moe", "gate_proj", "up_proj", "down_proj"},
      .router = is_renamed ? "router" : "router.layer"};
  for (BlockSpec& block : model.blocks) {
    decoder.add_attention(block, {.scale = residual_scale});
    decoder.add_mixture(block, shape);
  }
  return std::move(model);
}

}  // namespace

extern const Family kGraniteMoe{"granitemoe", describe_granite_moe,
                                ExpertStorage{ExpertStorage::Fused::kParallel}};

}  // namespace shardpress
