// Gemma 3's text model: sandwich norms with gains of 1 + w, and a RoPE for each kind of attention.

#include <cmath>

#include "models/decoder.h"

namespace shardpress {
namespace {

// transformers 5 gives each kind of attention its settings. Earlier configs have a key for each
// base, and `rope_scaling` for full attention alone.
Rope read_gemma_rope(const Fields& config, bool is_sliding, Decoder& decoder) {
  const Fields by_kind = config.object("rope_parameters");
  const Fields own = by_kind.object(is_sliding ? "sliding_attention" : "full_attention");
  const double base = is_sliding ? config.positive("rope_local_base_freq", 1e4)
                                 : config.positive("rope_theta", 1e6);
  if (by_kind.has("rope_theta") || by_kind.has("rope_type"))
    mark_unsupported(config, "rope_parameters", "names no kind of attention", decoder.model);
  const bool is_scaled = !is_sliding && config.has_content("rope_scaling");
  if (is_scaled && !config.object("rope_scaling").has("rope_type"))
    mark_unsupported(config, "rope_scaling", "has no 'rope_type'", decoder.model);
  return read_rope(config, is_scaled ? "rope_scaling" : "rope_parameters",
                   is_scaled ? config.object("rope_scaling") : own, decoder.attention.head_size,
                   {.default_base = own.positive("rope_theta", base)}, decoder.model);
}

Architecture describe_gemma3(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = 131072,
                   .default_vocabulary = 262208,
                   .default_heads = 8,
                   .default_kv_heads = 4,
                   .default_head_size = 256,
                   .default_tied = true,
                   .activation_key = "hidden_activation",
                   .default_activation = "gelu_pytorch_tanh",
                   .rope = std::nullopt,
                   .gain_offset = 1,
                   .qkv_bias = bias,
                   .output_bias = bias,
                   .head_norms = true});
  Architecture& model = decoder.model;
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (config.has(key)) mark_unsupported(config, key, "asks for soft capping", model);
  }
  model.needs_start_token = true;
  model.embedding_scale = static_cast<float>(std::sqrt(model.hidden));
  decoder.attention.score_scale =
      static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)));

  const Rope local = read_gemma_rope(config, true, decoder);
  const Rope global = read_gemma_rope(config, false, decoder);
  const Index period = config.count("sliding_window_pattern", 6);
  const std::vector<bool> slides =
      decoder.sliding_blocks([&](Index block) { return (block + 1) % period != 0; });
  for (std::size_t i = 0; i < slides.size(); ++i) {
    BlockSpec& block = model.blocks[i];
    decoder.attention.window = slides[i] ? read_window(config) : 0;
    decoder.attention.rope = slides[i] ? local : global;
    decoder.add_attention(block, {decoder.norm(block, "post_attention_layernorm")});
    decoder.add_mlp(block, "pre_feedforward_layernorm",
                    {decoder.norm(block, "post_feedforward_layernorm")});
  }
  return std::move(model);
}

}  // namespace

extern const Family kGemma3{"gemma3_text", describe_gemma3};

}  // namespace shardpress
