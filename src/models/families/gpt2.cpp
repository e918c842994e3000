#include <fmt/format.h>

#include <cmath>

#include "models/decoder.h"

namespace shardpress {
namespace {

Architecture describe_gpt2(const Fields& config, const TensorNames& tensors) {
  // The first releases hold the bare model, later ones the model with its head.
  const std::string root = tensors.contains("wpe.weight") ? "" : "transformer.";

  Architecture model;
  const Index hidden = model.hidden = config.count(key_or_alias(config, "n_embd", "hidden_size"));
  const Index heads = count_heads(config, key_or_alias(config, "n_head", "num_attention_heads"));
  if (hidden % heads != 0) throw config.error("n_head", "does not divide 'n_embd'", kWrongConfig);
  model.vocabulary = config.count("vocab_size");
  model.context =
      config.count(key_or_alias(config, "n_positions", "max_position_embeddings"), 1024);
  const auto epsilon = static_cast<float>(config.number("layer_norm_epsilon", 1e-5));
  model.position_embedding = root + "wpe.weight";
  model.final_norm = {root + "ln_f", hidden, epsilon, true};
  const Activation activation = read_activation(config, "activation_function", "gelu_new", model);
  describe_embeddings(root + "wte.weight", config.flag("tie_word_embeddings", true), tensors,
                      model);

  const Index blocks =
      count_blocks(config, key_or_alias(config, "n_layer", "num_hidden_layers"), tensors);
  const Index width = config.count("n_inner", 4 * hidden);
  const Index head_size = hidden / heads;
  const double scale = config.flag("scale_attn_weights", true) ? 1 / std::sqrt(head_size) : 1;
  const bool by_depth = config.flag("scale_attn_by_inverse_layer_idx", false);
  for (Index i = 0; i < blocks; ++i) {
    BlockSpec& block = model.blocks.emplace_back(BlockSpec{fmt::format("{}h.{}.", root, i)});
    const auto norm = [&](const char* name) {
      return NormSpec{block.prefix + name, hidden, epsilon, true};
    };
    const auto conv1d = [&](const char* name, Index rows, Index columns) {
      return LinearSpec{block.prefix + name, rows, columns, true, true};
    };
    const auto score_scale =
        static_cast<float>(by_depth ? scale / static_cast<double>(i + 1) : scale);
    add_attention(block, norm("ln_1"), {conv1d("attn.c_attn", 3 * hidden, hidden)},
                  {block.prefix + "attn", heads, heads, head_size, head_size, score_scale},
                  conv1d("attn.c_proj", hidden, hidden));
    add_mlp(block, norm("ln_2"), {conv1d("mlp.c_fc", width, hidden)}, activation,
            conv1d("mlp.c_proj", hidden, width));
  }
  return model;
}

}  // namespace

extern const Family kGpt2{"gpt2", describe_gpt2, {}, {}, false};

}  // namespace shardpress
