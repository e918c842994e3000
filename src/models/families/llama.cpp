// Llama, Mistral and Mixtral.

#include "models/decoder.h"

namespace shardpress {
namespace {

constexpr ExpertNames kMixtralNames{"block_sparse_moe", "w1", "w3", "w2"};

Architecture describe_llama(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = 2048,
                   .qkv_bias = bias,
                   .output_bias = bias,
                   .mlp_bias = config.flag("mlp_bias", false)});
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

Architecture describe_mistral(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, {.default_context = 131072, .default_kv_heads = 8});
  const Index window = read_window(config);
  const std::vector<bool> slides = decoder.sliding_blocks([](Index /*block*/) { return true; });
  for (std::size_t i = 0; i < slides.size(); ++i) {
    decoder.attention.window = slides[i] ? window : 0;
    decoder.add_attention(decoder.model.blocks[i]);
    decoder.add_mlp(decoder.model.blocks[i]);
  }
  return std::move(decoder.model);
}

Architecture describe_mixtral(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors,
                  {.default_context = 131072,
                   .default_kv_heads = 8,
                   .default_epsilon = 1e-5,
                   .rope = RopeStyle{.default_base = 1e6}});
  const MixtureShape shape{
      .width = decoder.width,
      .experts = config.count("num_local_experts", config.count("num_experts", 8)),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 2))},
      .names = kMixtralNames};
  decoder.attention.window = config.has("sliding_window") ? read_window(config) : 0;
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mixture(block, shape);
  }
  return std::move(decoder.model);
}

}  // namespace

extern const Family kLlama{"llama", describe_llama, {}, {}, false};
extern const Family kMistral{"mistral", describe_mistral, {}, {}, false};
extern const Family kMixtral{"mixtral", describe_mixtral, ExpertStorage{.split = kMixtralNames}};

}  // namespace shardpress
