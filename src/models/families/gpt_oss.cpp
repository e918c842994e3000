// gpt-oss: attention sinks, biases throughout, and a clamped SwiGLU.
#include "models/decoder.h"

namespace shardpress {
namespace {

Architecture describe_gpt_oss(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", true);
  Decoder decoder(config, tensors,
                  {.default_context = 131072,
                   .default_kv_heads = 8,
                   .default_head_size = 64,
                   .default_epsilon = 1e-5,
                   .activation_key = nullptr,
                   .rope = RopeStyle{.default_base = 150000,
                                     .default_settings = R"({"rope_type": "yarn", "factor": 32,
                       "truncate": false, "original_max_position_embeddings": 4096})"},
                   .qkv_bias = bias,
                   .output_bias = bias});
  const MixtureShape shape{
      .expert = {decoder.mlp.width, kUsualNames, true, read_offset_swiglu(config)},
      .experts = config.count("num_local_experts", config.count("num_experts", 128)),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 4))},
      .router = "router"};
  const std::vector<bool> slides = decoder.sliding_blocks([](Index i) { return i % 2 == 0; });
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    AttentionOp op = decoder.attention_of(block);
    op.window = slides[i] ? config.count("sliding_window", 128) : 0;
    op.sinks = {op.module + ".sinks", {op.heads}};
    decoder.add_attention(block, op);
    decoder.add_mixture(block, shape).logit_bias = {block.prefix + "mlp.router.bias",
                                                    {shape.experts}};
  }
  return std::move(decoder.model);
}

}  // namespace

extern const Family kGptOss{"gpt_oss", describe_gpt_oss};

}  // namespace shardpress
