// Qwen2, and Qwen3 dense and with experts.

#include <algorithm>

#include "models/decoder.h"

namespace shardpress {
namespace {

Index qwen_window(const Fields& config) {
  return config.flag("use_sliding_window", false) ? read_window(config) : 0;
}

Architecture describe_dense_qwen(const Fields& config, const TensorNames& tensors,
                                 const Variant& variant) {
  const Index window = qwen_window(config);
  Decoder decoder(config, tensors, variant);
  const Index first_sliding = config.integer("max_window_layers", 28);
  const std::vector<bool> slides =
      decoder.sliding_blocks([&](Index block) { return block >= first_sliding; });
  for (std::size_t i = 0; i < slides.size(); ++i) {
    decoder.attention.window = slides[i] ? window : 0;
    decoder.add_attention(decoder.model.blocks[i]);
    decoder.add_mlp(decoder.model.blocks[i]);
  }
  return std::move(decoder.model);
}

Variant qwen3_variant(const Fields& config, Index kv_heads, std::optional<Index> head_size) {
  const bool bias = config.flag("attention_bias", false);
  return {.default_context = 32768,
          .default_kv_heads = kv_heads,
          .default_head_size = head_size,
          .qkv_bias = bias,
          .output_bias = bias,
          .head_norms = true};
}

Architecture describe_qwen2(const Fields& config, const TensorNames& tensors) {
  return describe_dense_qwen(config, tensors,
                             {.default_context = 32768, .default_kv_heads = 32, .qkv_bias = true});
}

Architecture describe_qwen3(const Fields& config, const TensorNames& tensors) {
  return describe_dense_qwen(config, tensors, qwen3_variant(config, 32, 128));
}

Architecture describe_qwen3_moe(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, qwen3_variant(config, 4, std::nullopt));
  const MixtureShape shape{
      .width = config.count("moe_intermediate_size", 768),
      .experts = config.count("num_experts", config.count("num_local_experts", 128)),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 8)),
               .normalizes = config.flag("norm_topk_prob", false)}};
  const std::vector<Index> dense =
      config.has("mlp_only_layers") ? config.sizes("mlp_only_layers") : std::vector<Index>();
  const Index step = config.count("decoder_sparse_step", 1);
  decoder.attention.window = qwen_window(config);
  for (Index i = 0; i < std::ssize(decoder.model.blocks); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    decoder.add_attention(block);
    if ((i + 1) % step == 0 && std::ranges::count(dense, i) == 0) {
      decoder.add_mixture(block, shape);
    } else {
      decoder.add_mlp(block);
    }
  }
  return std::move(decoder.model);
}

}  // namespace

extern const Family kQwen2{"qwen2", describe_qwen2, {}, {}, false};
extern const Family kQwen3{"qwen3", describe_qwen3, {}, {}, false};
extern const Family kQwen3Moe{"qwen3_moe", describe_qwen3_moe};

}  // namespace shardpress
