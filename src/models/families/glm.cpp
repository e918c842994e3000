// GLM-4 as transformers has it, dense and with experts, and ChatGLM3 and GLM-4 under the names of
// their makers' own code.

#include <fmt/format.h>
#include <cmath>
#include "base/strings.h"
#include "models/decoder.h"

namespace shardpress {
namespace {

Architecture describe_any_glm(const Fields& config, const TensorNames& tensors, bool sandwich) {
  Decoder decoder(config, tensors,
                  {.default_context = 131072,
                   .default_kv_heads = 2,
                   .default_head_size = 128,
                   .default_epsilon = 1.5625e-7,
                   .rope = RopeStyle{.default_share = 0.5, .interleaved = true},
                   .qkv_bias = config.flag("attention_bias", true)});
  const Index hidden = decoder.model.hidden;
  for (BlockSpec& block : decoder.model.blocks) {
    const auto add_after = [&](const char* norm) {
      return sandwich ? ResidualOp{decoder.norm(block, norm)} : ResidualOp{};
    };
    decoder.add_attention(block, add_after("post_self_attn_layernorm"));
    add_mlp(block, decoder.norm(block, Decoder::kMlpNorm),
            {{block.prefix + "mlp.gate_up_proj", 2 * decoder.mlp.width, hidden}},
            decoder.activation, {block.prefix + "mlp.down_proj", hidden, decoder.mlp.width},
            add_after("post_mlp_layernorm"));
  }
  return std::move(decoder.model);
}

Architecture describe_glm(const Fields& config, const TensorNames& tensors) {
  return describe_any_glm(config, tensors, false);
}

Architecture describe_glm4(const Fields& config, const TensorNames& tensors) {
  return describe_any_glm(config, tensors, true);
}

Architecture describe_glm4_moe(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(
      config, tensors,
      {.default_context = 131072,
       .default_kv_heads = 8,
       .default_epsilon = 1e-5,
       .rope = RopeStyle{.default_share = 0.5},
       .qkv_bias = config.flag("attention_bias", false),
       .head_norms = config.flag("use_qk_norm", false) ? HeadNorms::kEach : HeadNorms::kNone});
  const MixtureShape shape = read_deepseek_mixture(decoder, {1408, 128, 8, 1});
  const Index first_sparse = config.integer("first_k_dense_replace", 1);
  decoder.add_prediction_block(decoder.one_more_block());
  for (Index i = 0; i < std::ssize(decoder.model.blocks); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    decoder.add_attention(block);
    if (i >= first_sparse) {
      decoder.add_mixture(block, shape);
    } else {
      decoder.add_mlp(block);
    }
  }
  return std::move(decoder.model);
}

// ChatGLM3 and GLM-4 multiply the RoPE base by `rope_ratio`, of 50 or more. ChatGLM2-32K divides
// the positions by its 16, and no key tells the two apart.
bool ratio_multiplies_base(const Fields& config) {
  constexpr double kLeastOfLaterModels = 50;
  const std::string name = lower_case(config.text("_name_or_path", ""));
  const auto names = [&](const char* model) { return name.find(model) != name.npos; };
  return !names("chatglm2") && (names("chatglm3") || names("glm-4") ||
                                config.number("rope_ratio") >= kLeastOfLaterModels);
}

void check_chatglm_settings(const Fields& config, Index head_size, Architecture& model) {
  struct Setting {
    const char* key;
    bool fallback;
    bool supported;
  };
  for (const auto& [key, fallback, supported] :
       {Setting{"multi_query_attention", false, true}, Setting{"rmsnorm", true, true},
        Setting{"post_layer_norm", true, true}, Setting{"original_rope", true, true},
        Setting{"apply_residual_connection_post_layernorm", false, false}}) {
    if (config.flag(key, fallback) == supported) continue;
    mark_unsupported(config, key, supported ? "is false" : "is true", model);
  }
  if (config.number("rope_ratio", 1) != 1 && !ratio_multiplies_base(config))
    mark_unsupported(config, "rope_ratio", "may divide the positions, as in ChatGLM2-32K", model);
  if (config.has("pre_seq_len"))
    mark_unsupported(config, "pre_seq_len", "asks for a learnt prefix", model);
  if (head_size % 4 != 0) mark_unsupported(config, "kv_channels", "is no multiple of 4", model);
}

Architecture describe_chatglm(const Fields& config, const TensorNames& tensors) {
  Architecture model;
  const Index hidden = model.hidden = config.count("hidden_size");
  const Index heads = count_heads(config, "num_attention_heads");
  const Index kv_heads = config.flag("multi_query_attention", false)
                             ? config.count("multi_query_group_num", 1)
                             : heads;
  if (heads % kv_heads != 0) {
    throw config.error("multi_query_group_num", "does not divide 'num_attention_heads'",
                       kWrongConfig);
  }
  const Index size = count_head_features(config, "kv_channels", 128);
  model.vocabulary = config.count("padded_vocab_size");
  model.context = config.count("seq_length", 2048);
  const auto epsilon = static_cast<float>(config.number("layernorm_epsilon", 1e-5));
  AttentionOp attention{{}, heads, kv_heads, size, size, static_cast<float>(1 / std::sqrt(size))};
  attention.rope = {
      .frequencies = rope_frequencies(size / 4, 10000 * config.positive("rope_ratio", 1)),
      .interleaved = true};
  model.embedding = "transformer.embedding.word_embeddings.weight";
  model.head = "transformer.output_layer.weight";
  model.final_norm = {"transformer.encoder.final_layernorm", hidden, epsilon};
  check_chatglm_settings(config, size, model);

  const Index blocks = count_blocks(config, "num_layers", tensors);
  const Index width = config.count("ffn_hidden_size");
  const bool bias = config.flag("add_bias_linear", false);
  const bool qkv_bias = bias || config.flag("add_qkv_bias", false);
  for (Index i = 0; i < blocks; ++i) {
    BlockSpec& block =
        model.blocks.emplace_back(BlockSpec{fmt::format("transformer.encoder.layers.{}.", i)});
    const std::string& prefix = block.prefix;
    attention.module = prefix + "self_attention";
    add_attention(
        block, NormSpec{prefix + "input_layernorm", hidden, epsilon},
        {{attention.module + ".query_key_value", (heads + 2 * kv_heads) * size, hidden, qkv_bias}},
        attention, {attention.module + ".dense", hidden, heads * size, bias});
    add_mlp(block, NormSpec{prefix + "post_attention_layernorm", hidden, epsilon},
            {{prefix + "mlp.dense_h_to_4h", 2 * width, hidden, bias}}, Activation::kSilu,
            {prefix + "mlp.dense_4h_to_h", hidden, width, bias});
  }
  return model;
}

}  // namespace

extern const Family kGlm{"glm", describe_glm};
extern const Family kGlm4{"glm4", describe_glm4};
extern const Family kGlm4Moe{"glm4_moe", describe_glm4_moe};
extern const Family kChatglm{"chatglm", describe_chatglm};

}  // namespace shardpress
