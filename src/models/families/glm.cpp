// GLM-4 as transformers has it, and ChatGLM3 and GLM-4 under the names of their makers' own code.

#include <fmt/core.h>
#include <cmath>
#include "base/strings.h"
#include "models/families.h"

namespace shardpress {
namespace {

BlockSpec describe_chatglm_block(const Fields& config, const Architecture& model, Index index) {
  const std::string prefix = fmt::format("transformer.encoder.layers.{}.", index);
  const Index queries = model.heads * model.head_size;
  const Index keys = model.kv_heads * model.head_size;
  const Index width = config.count("ffn_hidden_size");
  const bool bias = config.flag("add_bias_linear", false);
  BlockSpec block{.prefix = prefix,
                  .attention_module = prefix + "self_attention",
                  .score_scale = static_cast<float>(1 / std::sqrt(model.head_size))};
  block.norms_before[kAttentionInput] = {prefix + "input_layernorm", model.hidden};
  block.norms_before[kMlpInput] = {prefix + "post_attention_layernorm", model.hidden};
  block.linears[kAttentionInput] = {{prefix + "self_attention.query_key_value", queries + 2 * keys,
                                     model.hidden, bias || config.flag("add_qkv_bias", false)}};
  block.linears[kAttentionOutput] = {
      {prefix + "self_attention.dense", model.hidden, queries, bias}};
  block.linears[kMlpInput] = {{prefix + "mlp.dense_h_to_4h", 2 * width, model.hidden, bias}};
  block.linears[kMlpOutput] = {{prefix + "mlp.dense_4h_to_h", model.hidden, width, bias}};
  return block;
}

// ChatGLM3 and GLM-4 multiply the rotary base by `rope_ratio`, of 50 or more. ChatGLM2-32K divides
// the positions by its 16, and no key tells the two apart.
bool ratio_multiplies_base(const Fields& config) {
  constexpr double kLeastOfLaterModels = 50;
  const std::string name = lower_case(config.text("_name_or_path", ""));
  const auto names = [&](const char* model) { return name.find(model) != name.npos; };
  return !names("chatglm2") && (names("chatglm3") || names("glm-4") ||
                                config.number("rope_ratio") >= kLeastOfLaterModels);
}

void check_chatglm_settings(const Fields& config, Architecture& model) {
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
  if (model.head_size % 4 != 0)
    mark_unsupported(config, "kv_channels", "is no multiple of 4", model);
}

}  // namespace

Architecture describe_glm(const Fields& config, const TensorNames& tensors) {
  Architecture model = describe_like_llama(config, tensors,
                                           {.default_context = 131072,
                                            .default_kv_heads = 2,
                                            .default_head_size = 128,
                                            .default_epsilon = 1.5625e-7,
                                            .rope = {.default_share = 0.5, .interleaved = true},
                                            .qkv_bias = config.flag("attention_bias", true)});
  for (BlockSpec& block : model.blocks) {
    const Index width = block.linears[kMlpOutput].front().columns;
    block.linears[kMlpInput] = {{block.prefix + "mlp.gate_up_proj", 2 * width, model.hidden}};
  }
  return model;
}

Architecture describe_glm4(const Fields& config, const TensorNames& tensors) {
  Architecture model = describe_glm(config, tensors);
  for (BlockSpec& block : model.blocks) {
    block.norms_after[kAttentionOutput] = {block.prefix + "post_self_attn_layernorm", model.hidden};
    block.norms_after[kMlpOutput] = {block.prefix + "post_mlp_layernorm", model.hidden};
  }
  return model;
}

Architecture describe_chatglm(const Fields& config, const TensorNames& tensors) {
  Architecture model;
  model.hidden = config.count("hidden_size");
  model.heads = count_heads(config, "num_attention_heads");
  model.kv_heads = config.flag("multi_query_attention", false)
                       ? config.count("multi_query_group_num", 1)
                       : model.heads;
  if (model.heads % model.kv_heads != 0) {
    throw config.error("multi_query_group_num", "does not divide 'num_attention_heads'",
                       kWrongConfig);
  }
  model.head_size = count_head_features(config, "kv_channels", 128);
  model.vocabulary = config.count("padded_vocab_size");
  model.context = config.count("seq_length", 2048);
  model.norm_epsilon = static_cast<float>(config.number("layernorm_epsilon", 1e-5));
  model.rope = {.frequencies =
                    rope_frequencies(model.head_size / 4, 10000 * config.positive("rope_ratio", 1)),
                .interleaved = true};
  model.embedding = "transformer.embedding.word_embeddings.weight";
  model.head = "transformer.output_layer.weight";
  model.final_norm = {"transformer.encoder.final_layernorm", model.hidden};
  check_chatglm_settings(config, model);
  const Index blocks = count_blocks(config, "num_layers", tensors);
  for (Index i = 0; i < blocks; ++i)
    model.blocks.push_back(describe_chatglm_block(config, model, i));
  return model;
}

}  // namespace shardpress
