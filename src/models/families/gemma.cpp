// Families with sandwich norms and gains of 1 + w: Gemma 2 and 3, and Muse Glimmer.
#include <cmath>

#include "models/decoder.h"

namespace shardpress {
namespace {

Variant gemma_variant(const Fields& config, Index context, Index vocabulary) {
  const bool bias = config.flag("attention_bias", false);
  return {.default_context = context,
          .default_vocabulary = vocabulary,
          .default_heads = 8,
          .default_kv_heads = 4,
          .default_head_size = 256,
          .default_tied = true,
          .activation_key = "hidden_activation",
          .default_activation = "gelu_pytorch_tanh",
          .gain_offset = 1,
          .qkv_bias = bias,
          .output_bias = bias};
}

void read_gemma_scales(Decoder& decoder) {
  decoder.model.needs_start_token = true;
  decoder.model.embedding_scale = static_cast<float>(std::sqrt(decoder.model.hidden));
  decoder.attention.score_scale =
      static_cast<float>(1 / std::sqrt(decoder.config().positive("query_pre_attn_scalar", 256)));
}

/// `epsilon` is that of the norms after the sublayers.
void add_sandwiches(const Decoder& decoder, BlockSpec& block, const AttentionOp& attention,
                    float epsilon, std::vector<LinearSpec> further = {}) {
  const auto after = [&](const char* name) {
    NormSpec norm = decoder.norm(block, name);
    norm.epsilon = epsilon;
    return ResidualOp{norm};
  };
  decoder.add_attention(block, attention, std::move(further), after("post_attention_layernorm"));
  decoder.add_mlp(block, "pre_feedforward_layernorm", after("post_feedforward_layernorm"));
}

Architecture describe_gemma2(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors, gemma_variant(config, 8192, 256000));
  read_gemma_scales(decoder);
  decoder.model.logit_cap = read_cap(config, "final_logit_softcapping", 30);
  decoder.attention.soft_cap = read_cap(config, "attn_logit_softcapping", 50);
  const std::vector<bool> slides = decoder.sliding_blocks([](Index i) { return i % 2 == 0; });
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    decoder.attention.window = slides[i] ? read_window(config) : 0;
    add_sandwiches(decoder, block, decoder.attention_of(block), decoder.model.final_norm.epsilon);
  }
  return std::move(decoder.model);
}

Architecture describe_gemma3(const Fields& config, const TensorNames& tensors) {
  Variant variant = gemma_variant(config, 131072, 262208);
  variant.rope.reset();
  variant.head_norms = HeadNorms::kEach;
  Decoder decoder(config, tensors, variant);
  Architecture& model = decoder.model;
  read_gemma_scales(decoder);
  // Engines apply these caps. transformers applies only the last, and only without a wrapper.
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (config.has(key) && (key[0] == 'a' || tensors.wrapper != nullptr))
      mark_unsupported(config, key, "asks for soft capping", model);
  }
  model.logit_cap = read_cap(config, "final_logit_softcapping");
  const Index size = decoder.attention.head_size;
  const Rope local =
      read_rope_of_kind(config, true, size, {config.positive("rope_local_base_freq", 1e4)}, model);
  const Rope global =
      read_rope_of_kind(config, false, size, {config.positive("rope_theta", 1e6)}, model);
  const Index period = config.count("sliding_window_pattern", 6);
  const std::vector<bool> slides =
      decoder.sliding_blocks([&](Index i) { return (i + 1) % period != 0; });
  for (Index i = 0; i < decoder.blocks(); ++i) {
    decoder.attention.window = slides[i] ? read_window(config) : 0;
    decoder.attention.rope = slides[i] ? local : global;
    add_sandwiches(decoder, model.blocks[i], decoder.attention_of(model.blocks[i]),
                   model.final_norm.epsilon);
  }
  return std::move(model);
}

Architecture describe_muse_glimmer(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = 131072,
                   .default_kv_heads = 2,
                   .default_head_size = 128,
                   .default_epsilon = 1e-5,
                   .activation_key = "hidden_activation",
                   .gain_offset = 1,
                   .qkv_bias = bias,
                   .output_bias = bias});
  Architecture& model = decoder.model;
  model.final_norm.gain_offset = 0;
  model.logit_scale = static_cast<float>(config.positive("output_multiplier", 1 / std::sqrt(26)));
  model.logit_cap = read_cap(config, "final_logit_softcapping", 20);
  model.blocks.front().append(
      AddOp{kResidual, {.norm = decoder.bare_norm(model.hidden), .replaces = true}});
  AttentionOp& attention = decoder.attention;
  attention.query_norm = attention.key_norm = decoder.bare_norm(attention.head_size);
  attention.score_scale *= static_cast<float>(config.positive("qk_scale_factor", 3.87));
  attention.gates = RowSource::of_layer(0, attention.heads * attention.head_size);

  const auto is_local = [&](Index i) { return (decoder.blocks() - 1 - i) % 4 != 0; };
  const std::vector<bool> slides = decoder.sliding_blocks(is_local);
  const std::vector<double> bases = numbers_by_block(decoder, "layer_rope_theta");
  const double base =
      config.object("rope_parameters").number("rope_theta", config.number("rope_theta", 1e4));
  for (Index i = 0; i < decoder.blocks(); ++i) {
    if (!bases.empty() && bases[i] != 0 && bases[i] != base)
      mark_unsupported(config, "layer_rope_theta", "has a base other than 'rope_theta'", model);
    AttentionOp op = decoder.attention_of(model.blocks[i]);
    if (bases.empty() ? !is_local(i) : bases[i] == 0) op.rope.reset();
    op.window = slides[i] ? config.count("sliding_window", 2048) : 0;
    add_sandwiches(decoder, model.blocks[i], op,
                   static_cast<float>(config.number("post_norm_eps", 1e-8)),
                   {{op.module + ".gate_proj", op.gates.count, model.hidden}});
  }
  return std::move(model);
}

}  // namespace

extern const Family kGemma2{"gemma2", describe_gemma2};
extern const Family kGemma3{"gemma3", describe_gemma3};
extern const Family kMuseGlimmer{"muse_glimmer", describe_muse_glimmer};

}  // namespace shardpress
