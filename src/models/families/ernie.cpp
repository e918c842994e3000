// ERNIE 4.5, dense and with experts.

#include "models/decoder.h"

namespace shardpress {
namespace {

Variant ernie_variant(const Fields& config, Index kv_heads, std::optional<Index> head_size) {
  const bool bias = config.flag("use_bias", false);
  return {.default_context = 131072,
          .default_kv_heads = kv_heads,
          .default_head_size = config.is_null("head_dim") ? std::nullopt : head_size,
          .default_epsilon = 1e-5,
          .default_tied = true,
          .rope = RopeStyle{.default_base = 500000, .interleaved = true},
          .qkv_bias = bias,
          .output_bias = bias,
          .mlp_bias = bias};
}

Architecture describe_ernie(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, ernie_variant(config, 2, 128));
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

Architecture describe_ernie_moe(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, ernie_variant(config, 4, std::nullopt));
  Architecture& model = decoder.model;
  if (config.flag("use_bias", false))
    mark_unsupported(config, "use_bias", "gives the output head a bias", model);
  decoder.assume("moe_gate_act", "softmax");
  const Index width = config.count("moe_intermediate_size", 1536);
  const MixtureShape shape{
      .expert = {width},
      .experts = config.count("moe_num_experts", config.count("num_experts", 64)),
      .rule = {.top_k = static_cast<int>(
                   config.count(key_or_alias(config, "moe_k", "num_experts_per_tok"), 6)),
               .least_sum = static_cast<float>(config.number("moe_norm_min", 1e-12))},
      .shared = shared_experts(width * count_shared_experts(config, "moe_num_shared_experts", 2))};
  const Index blocks = std::ssize(model.blocks);
  const Index last = config.integer("moe_layer_end_index", -1);
  const Range mixed{config.integer("moe_layer_start_index", 1),
                    last == -1 ? blocks : std::min(last, blocks) + 1};
  const Index step = config.count("moe_layer_interval", 1);
  for (Index i = 0; i < blocks; ++i) {
    BlockSpec& block = model.blocks[i];
    decoder.add_attention(block);
    if (mixed.contains(i) && (i + 1) % step == 0) {
      decoder.add_mixture(block, shape).bias = {block.prefix + kErnieBias, {1, shape.experts}};
    } else {
      decoder.add_mlp(block);
    }
  }
  const std::string stem = decoder.root + "mtp_";
  if (BlockSpec* block =
          decoder.add_prediction_block({stem + "block.0.", stem + "emb_norm.0",
                                        stem + "hidden_norm.0", stem + "linear_proj.0"})) {
    decoder.add_attention(*block);
    decoder.add_mlp(*block);
  }
  return std::move(model);
}

}  // namespace

extern const Family kErnie{"ernie4_5", describe_ernie};
extern const Family kErnieMoe{"ernie4_5_moe", describe_ernie_moe};

}  // namespace shardpress
