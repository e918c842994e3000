// Qwen2 and Qwen3, dense and with experts, and the language models of their multimodal kin.

#include <algorithm>

#include "models/families/qwen.h"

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
          .head_norms = HeadNorms::kEach};
}

Architecture describe_qwen2(const Fields& config, const TensorNames& tensors) {
  return describe_dense_qwen(config, tensors,
                             {.default_context = 32768, .default_kv_heads = 32, .qkv_bias = true});
}

Architecture describe_qwen3(const Fields& config, const TensorNames& tensors) {
  return describe_dense_qwen(config, tensors, qwen3_variant(config, 32, 128));
}

Architecture describe_qwen3_with_experts(const Fields& config, const TensorNames& tensors,
                                         const Variant& variant, const QwenExperts& experts) {
  Decoder decoder(config, tensors, variant);
  decoder.attention.window = qwen_window(config);
  for (Index i = 0; i < decoder.blocks(); ++i) {
    decoder.add_attention(decoder.model.blocks[i]);
    add_qwen_experts(decoder, decoder.model.blocks[i], i, experts);
  }
  return std::move(decoder.model);
}

Architecture describe_qwen3_moe(const Fields& config, const TensorNames& tensors) {
  return describe_qwen3_with_experts(config, tensors, qwen3_variant(config, 4, std::nullopt),
                                     {768, 128, 8, false});
}

Variant with_base(Variant variant, Index context, double base) {
  variant.default_context = context;
  variant.rope = RopeStyle{base};
  return variant;
}

Architecture describe_qwen2_5_vl(const Fields& config, const TensorNames& tensors) {
  const Variant variant{
      .default_context = 0, .default_kv_heads = 8, .default_epsilon = 1e-5, .qkv_bias = true};
  return describe_dense_qwen(config, tensors, with_base(variant, 32768, 1e6));
}

Architecture describe_qwen3_vl(const Fields& config, const TensorNames& tensors) {
  return describe_dense_qwen(config, tensors,
                             with_base(qwen3_variant(config, 32, 128), 128000, 5e5));
}

Architecture describe_qwen3_vl_moe(const Fields& config, const TensorNames& tensors) {
  Architecture model = describe_qwen3_with_experts(
      config, tensors, with_base(qwen3_variant(config, 16, std::nullopt), 128000, 5e5),
      {1408, 60, 4, true});
  if (!config.flag("norm_topk_prob", true))
    mark_unsupported(config, "norm_topk_prob", "is false", model);
  return model;
}

Architecture describe_qwen2_moe(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors,
                  {.default_context = 32768,
                   .default_kv_heads = 16,
                   .qkv_bias = config.flag("qkv_bias", true)});
  const Index first_full = config.integer("max_window_layers", 28);
  const std::vector<bool> slides =
      decoder.sliding_blocks([&](Index i) { return i % 2 == 0 && i < first_full; });
  for (Index i = 0; i < decoder.blocks(); ++i) {
    decoder.attention.window = slides[i] ? qwen_window(config) : 0;
    decoder.add_attention(decoder.model.blocks[i]);
    add_qwen_experts(decoder, decoder.model.blocks[i], i, {1408, 60, 4, false, 5632});
  }
  return std::move(decoder.model);
}

}  // namespace

void add_qwen_experts(const Decoder& decoder, BlockSpec& block, Index number,
                      const QwenExperts& defaults) {
  const Fields& config = decoder.config();
  const std::vector<Index> dense =
      config.has("mlp_only_layers") ? config.sizes("mlp_only_layers") : std::vector<Index>();
  if ((number + 1) % config.count("decoder_sparse_step", 1) != 0 ||
      std::ranges::count(dense, number) > 0)
    return decoder.add_mlp(block);
  MixtureShape shape{
      .expert = {config.count("moe_intermediate_size", defaults.width)},
      .experts = config.count("num_experts", config.count("num_local_experts", defaults.experts)),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", defaults.top_k)),
               .normalizes = config.flag("norm_topk_prob", defaults.normalizes)}};
  if (defaults.shared_width > 0) {
    shape.shared = shared_experts(
        config.count("shared_expert_intermediate_size", defaults.shared_width), "shared_expert");
    shape.shared_gate = "shared_expert_gate";
  }
  decoder.add_mixture(block, shape);
}

extern const Family kQwen2Moe{"qwen2_moe", describe_qwen2_moe};
extern const Family kQwen25Vl{"qwen2_5_vl", describe_qwen2_5_vl};
extern const Family kQwen3Vl{"qwen3_vl", describe_qwen3_vl};
extern const Family kQwen3VlMoe{"qwen3_vl_moe", describe_qwen3_vl_moe};
extern const Family kQwen2{"qwen2", describe_qwen2, {}, {}, false};
extern const Family kQwen3{"qwen3", describe_qwen3, {}, {}, false};
extern const Family kQwen3Moe{"qwen3_moe", describe_qwen3_moe};

}  // namespace shardpress
