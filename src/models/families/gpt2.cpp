#include <fmt/core.h>

#include <cmath>

#include "models/families.h"

namespace shardpress {
namespace {

BlockSpec describe_gpt2_block(const std::string& prefix, Index hidden, Index width) {
  const auto conv1d = [&](const char* name, Index rows, Index columns) {
    return std::vector<LinearSpec>{{prefix + name, rows, columns, true, true}};
  };
  BlockSpec block{.prefix = prefix, .attention_module = prefix + "attn"};
  block.linears[kAttentionInput] = conv1d("attn.c_attn", 3 * hidden, hidden);
  block.linears[kAttentionOutput] = conv1d("attn.c_proj", hidden, hidden);
  block.linears[kMlpInput] = conv1d("mlp.c_fc", width, hidden);
  block.linears[kMlpOutput] = conv1d("mlp.c_proj", hidden, width);
  block.norms_before[kAttentionInput] = {prefix + "ln_1", hidden, true};
  block.norms_before[kMlpInput] = {prefix + "ln_2", hidden, true};
  return block;
}

}  // namespace

Architecture describe_gpt2(const Fields& config, const TensorNames& tensors) {
  // The first releases hold the bare model, later ones the model with its head.
  const std::string root = tensors.contains("wpe.weight") ? "" : "transformer.";

  Architecture model;
  model.hidden = config.count(key_or_alias(config, "n_embd", "hidden_size"));
  model.heads = model.kv_heads =
      count_heads(config, key_or_alias(config, "n_head", "num_attention_heads"));
  if (model.hidden % model.heads != 0) {
    throw config.error("n_head", "does not divide 'n_embd'", kWrongConfig);
  }
  model.head_size = model.hidden / model.heads;
  model.vocabulary = config.count("vocab_size");
  model.context =
      config.count(key_or_alias(config, "n_positions", "max_position_embeddings"), 1024);
  model.norm_epsilon = static_cast<float>(config.number("layer_norm_epsilon", 1e-5));
  model.position_embedding = root + "wpe.weight";
  model.final_norm = {root + "ln_f", model.hidden, true};
  describe_activation(config, "activation_function", "gelu_new", model);
  describe_embeddings(root + "wte.weight", config.flag("tie_word_embeddings", true), tensors,
                      model);

  const Index blocks =
      count_blocks(config, key_or_alias(config, "n_layer", "num_hidden_layers"), tensors);
  const Index width = config.count("n_inner", 4 * model.hidden);
  const double scale = config.flag("scale_attn_weights", true) ? 1 / std::sqrt(model.head_size) : 1;
  const bool by_depth = config.flag("scale_attn_by_inverse_layer_idx", false);
  for (Index i = 0; i < blocks; ++i) {
    model.blocks.push_back(
        describe_gpt2_block(fmt::format("{}h.{}.", root, i), model.hidden, width));
    model.blocks.back().score_scale =
        static_cast<float>(by_depth ? scale / static_cast<double>(i + 1) : scale);
  }
  return model;
}

}  // namespace shardpress
