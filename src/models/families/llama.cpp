// Llama, and the families that differ from it in a few settings.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "models/families.h"

namespace shardpress {
namespace {

constexpr Index kDefaultWindow = 4096;

// A bare model has no root, and those for answering questions have another.
std::string root_of(const Fields& config, const TensorNames& tensors) {
  if (predicts_tokens(config)) return "model.";
  for (const std::string root : {"", "transformer."}) {
    if (tensors.contains(root + "embed_tokens.weight")) return root;
  }
  return "model.";
}

BlockSpec describe_block(const std::string& prefix, const Architecture& model, Index width,
                         const Variant& variant) {
  const std::string attention = prefix + "self_attn";
  const Index queries = model.heads * model.head_size;
  const Index keys = model.kv_heads * model.head_size;

  BlockSpec block{.prefix = prefix,
                  .attention_module = attention,
                  .score_scale = static_cast<float>(1 / std::sqrt(model.head_size))};
  block.norms_before[kAttentionInput] = {prefix + "input_layernorm", model.hidden};
  block.norms_before[kMlpInput] = {prefix + "post_attention_layernorm", model.hidden};
  block.linears[kAttentionInput] = {
      {attention + ".q_proj", queries, model.hidden, variant.qkv_bias},
      {attention + ".k_proj", keys, model.hidden, variant.qkv_bias},
      {attention + ".v_proj", keys, model.hidden, variant.qkv_bias}};
  block.linears[kAttentionOutput] = {
      {attention + ".o_proj", model.hidden, queries, variant.output_bias}};
  describe_mlp(prefix + "mlp.", {model.hidden, width, variant.mlp_bias}, kUsualNames, block);
  if (variant.head_norms) {
    block.query_norm = {attention + ".q_norm", model.head_size};
    block.key_norm = {attention + ".k_norm", model.head_size};
  }
  return block;
}

Index read_window(const Fields& config) {
  return config.is_null("sliding_window") ? 0 : config.count("sliding_window", kDefaultWindow);
}

// Blocks slide as `layer_types` says or, without it, from `first_sliding` on.
Architecture with_windows(Architecture model, const Fields& config, Index window,
                          Index first_sliding) {
  const std::vector<std::string> types = config.texts("layer_types");
  if (!types.empty() && types.size() != model.blocks.size()) {
    throw config.error("layer_types", "does not have one entry for each layer", kWrongConfig);
  }
  for (Index i = 0; i < std::ssize(model.blocks); ++i) {
    const bool slides = types.empty() ? i >= first_sliding : types[i] == "sliding_attention";
    if (!types.empty() && !slides && types[i] != "full_attention") {
      mark_unsupported(config, "layer_types", "holds '" + types[i] + "'", model);
    }
    model.blocks[i].window = slides ? window : 0;
  }
  return model;
}

Architecture describe_qwen(const Fields& config, const TensorNames& tensors,
                           const Variant& variant) {
  const Index window = config.flag("use_sliding_window", false) ? read_window(config) : 0;
  return with_windows(describe_like_llama(config, tensors, variant), config, window,
                      config.integer("max_window_layers", 28));
}

}  // namespace

void describe_mlp(const std::string& prefix, MlpShape shape, const ExpertNames& names,
                  BlockSpec& block) {
  block.linears[kMlpInput] = {{prefix + names.gate, shape.width, shape.hidden, shape.has_bias},
                              {prefix + names.up, shape.width, shape.hidden, shape.has_bias}};
  block.linears[kMlpOutput] = {{prefix + names.down, shape.hidden, shape.width, shape.has_bias}};
}

Architecture describe_like_llama(const Fields& config, const TensorNames& tensors,
                                 const Variant& variant) {
  Architecture model;
  model.hidden = config.count("hidden_size");
  model.heads = count_heads(config, "num_attention_heads");
  model.kv_heads =
      config.is_null("num_key_value_heads")
          ? model.heads
          : config.count("num_key_value_heads", variant.default_kv_heads.value_or(model.heads));
  model.head_size = count_head_features(
      config, "head_dim", variant.default_head_size.value_or(model.hidden / model.heads));
  if (model.heads % model.kv_heads != 0) {
    throw config.error("num_key_value_heads", "does not divide 'num_attention_heads'",
                       kWrongConfig);
  }
  if (model.head_size < 1) {
    throw config.error("head_dim", fmt::format("comes to {}", model.head_size), kWrongConfig);
  }
  model.vocabulary = config.count("vocab_size");
  model.context = config.count("max_position_embeddings", variant.default_context);
  model.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", variant.default_epsilon));
  const std::string root = root_of(config, tensors);
  model.final_norm = {root + "norm", model.hidden};
  describe_activation(config, "hidden_act", "silu", model);
  describe_rope(config, model.head_size, variant.rope, model);
  const bool tied = config.flag("tie_word_embeddings", variant.default_tied);
  describe_embeddings(root + "embed_tokens.weight", tied || !predicts_tokens(config), tensors,
                      model);

  const Index blocks = count_blocks(config, "num_hidden_layers", tensors);
  const Index width = config.count("intermediate_size");
  for (Index i = 0; i < blocks; ++i)
    model.blocks.push_back(
        describe_block(fmt::format("{}layers.{}.", root, i), model, width, variant));
  return model;
}

Architecture describe_llama(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  return describe_like_llama(config, tensors,
                             {.default_context = 2048,
                              .qkv_bias = bias,
                              .output_bias = bias,
                              .mlp_bias = config.flag("mlp_bias", false)});
}

Architecture describe_mistral(const Fields& config, const TensorNames& tensors) {
  return with_windows(
      describe_like_llama(config, tensors, {.default_context = 131072, .default_kv_heads = 8}),
      config, read_window(config), 0);
}

Architecture describe_qwen2(const Fields& config, const TensorNames& tensors) {
  return describe_qwen(config, tensors,
                       {.default_context = 32768, .default_kv_heads = 32, .qkv_bias = true});
}

Architecture describe_qwen3(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  return describe_qwen(config, tensors,
                       {.default_context = 32768,
                        .default_kv_heads = 32,
                        .default_head_size = 128,
                        .qkv_bias = bias,
                        .output_bias = bias,
                        .head_norms = true});
}

Architecture describe_mixtral(const Fields& config, const TensorNames& tensors) {
  Architecture model = describe_like_llama(config, tensors,
                                           {.default_context = 131072,
                                            .default_kv_heads = 8,
                                            .default_epsilon = 1e-5,
                                            .rope = {.default_base = 1e6}});
  const MixtureShape shape{
      .hidden = model.hidden,
      .width = config.count("intermediate_size"),
      .experts = config.count("num_local_experts", config.count("num_experts", 8)),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 2))},
      .names = kMixtralNames};
  for (BlockSpec& block : model.blocks) {
    block.window = config.has("sliding_window") ? read_window(config) : 0;
    describe_mixture(config, tensors, shape, model, block);
  }
  return model;
}

Architecture describe_qwen3_moe(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Architecture model = describe_like_llama(config, tensors,
                                           {.default_context = 32768,
                                            .default_kv_heads = 4,
                                            .qkv_bias = bias,
                                            .output_bias = bias,
                                            .head_norms = true});
  const MixtureShape shape{
      .hidden = model.hidden,
      .width = config.count("moe_intermediate_size", 768),
      .experts = config.count("num_experts", config.count("num_local_experts", 128)),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 8)),
               .normalizes = config.flag("norm_topk_prob", false)}};
  const std::vector<Index> dense =
      config.has("mlp_only_layers") ? config.sizes("mlp_only_layers") : std::vector<Index>();
  const Index step = config.count("decoder_sparse_step", 1);
  for (Index i = 0; i < std::ssize(model.blocks); ++i) {
    model.blocks[i].window = config.flag("use_sliding_window", false) ? read_window(config) : 0;
    if ((i + 1) % step != 0 || std::ranges::count(dense, i) > 0) continue;
    describe_mixture(config, tensors, shape, model, model.blocks[i]);
  }
  return model;
}

}  // namespace shardpress
