// Granite, dense, with experts and with Mamba. It multiplies the embedding, attention's scores,
// each addition to the residual stream and the logits by constants.
#include "models/scan_layers.h"

namespace shardpress {
namespace {

Variant granite_variant(const Fields& config) {
  const bool bias = config.flag("attention_bias", false);
  return {.default_context = 2048, .qkv_bias = bias, .output_bias = bias};
}

void read_multipliers(Decoder& decoder) {
  const auto multiplier = [&](const char* key) {
    return static_cast<float>(decoder.config().positive(key, 1));
  };
  decoder.model.embedding_scale = multiplier("embedding_multiplier");
  decoder.model.logit_scale = 1 / multiplier("logits_scaling");
  decoder.attention.score_scale = multiplier("attention_multiplier");
  decoder.add.scale = multiplier("residual_multiplier");
}

MixtureShape read_granite_mixture(const Decoder& decoder) {
  const Fields& config = decoder.config();
  // The releases have one more level in the router's name than transformers has in memory.
  return {.expert = {config.count("intermediate_size"),
                     {"block_sparse_moe", "gate_proj", "up_proj", "down_proj"}},
          .experts = config.count("num_local_experts", 8),
          .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 2))},
          .router = decoder.pick(decoder.model.blocks.front().prefix + "block_sparse_moe.",
                                 {"router.layer", "router"}, ".weight")};
}

Architecture describe_granite(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, granite_variant(config));
  read_multipliers(decoder);
  decoder.mlp.bias = config.flag("mlp_bias", false);
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

Architecture describe_granite_moe(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, granite_variant(config));
  read_multipliers(decoder);
  const MixtureShape shape = read_granite_mixture(decoder);
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mixture(block, shape);
  }
  return std::move(decoder.model);
}

MambaShape read_granite_mamba(const Decoder& decoder) {
  const Fields& config = decoder.config();
  const Index features = count_head_features(config, "mamba_expand", 2) * decoder.model.hidden;
  const Index heads = count_heads(config, "mamba_n_heads", 128);
  MambaShape shape{.heads = heads,
                   .head_size = features / heads,
                   .state = count_head_features(config, "mamba_d_state", 256),
                   .groups = count_heads(config, "mamba_n_groups", 1),
                   .taps = count_head_features(config, "mamba_d_conv", 4),
                   .activation = decoder.activation,
                   .has_bias = config.flag("mamba_proj_bias", false),
                   .has_convolution_bias = config.flag("mamba_conv_bias", true)};
  check_divides(config, "mamba_n_heads", heads, features, "Mamba's features");
  check_divides(config, "mamba_n_groups", shape.groups, heads, "'mamba_n_heads'");
  shape.decay_rule = read_step_limits(config, "time_step_limit");
  return shape;
}

Architecture describe_granite_hybrid(const Fields& config, const TensorNames& tensors) {
  Variant variant = granite_variant(config);
  if (config.text("position_embedding_type", "") != "rope") variant.rope.reset();
  Decoder decoder(config, tensors, variant);
  read_multipliers(decoder);
  decoder.assume("normalization_function", "rmsnorm");
  const std::string key = key_or_alias(config, "layer_types", "layers_block_type");
  const std::vector<bool> is_mamba = decoder.blocks_of_type(
      key.c_str(), "linear_attention", "full_attention", [](Index /*block*/) { return true; });
  decoder.mlp = {config.count("shared_intermediate_size", 1024),
                 {"shared_mlp", "input_linear", nullptr, "output_linear"}};
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    if (is_mamba[i]) {
      add_mamba(decoder, block, decoder.norm(block, "input_layernorm"), "mamba",
                read_granite_mamba(decoder));
    } else {
      decoder.add_attention(block);
    }
    if (config.integer("num_local_experts", 8) > 0)
      decoder.add_mixture(block, read_granite_mixture(decoder));
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

}  // namespace

extern const Family kGranite{"granite", describe_granite};
extern const Family kGraniteMoe{"granitemoe", describe_granite_moe,
                                ExpertStorage{ExpertStorage::Fused::kParallel}};
extern const Family kGraniteHybrid{"granitemoehybrid", describe_granite_hybrid};

}  // namespace shardpress
