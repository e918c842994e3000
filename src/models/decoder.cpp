#include "models/decoder.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/strings.h"

namespace shardpress {
namespace {

struct NamedActivation {
  std::string_view name;
  Activation function;
};
constexpr std::array<NamedActivation, 7> kActivations{{{"silu", Activation::kSilu},
                                                       {"swish", Activation::kSilu},
                                                       {"gelu_new", Activation::kGeluTanh},
                                                       {"gelu_fast", Activation::kGeluTanh},
                                                       {"gelu_pytorch_tanh", Activation::kGeluTanh},
                                                       {"gelu", Activation::kGelu},
                                                       {"relu", Activation::kRelu}}};

// A bare model has no root, and those for answering questions have another.
std::string root_of(const Fields& config, const TensorNames& tensors) {
  if (predicts_tokens(config)) return "model.";
  for (const std::string root : {"", "transformer."}) {
    if (tensors.contains(root + "embed_tokens.weight")) return root;
  }
  return "model.";
}

AttentionOp read_heads(const Fields& config, Index hidden, const Variant& variant) {
  const Index heads = count_heads(config, "num_attention_heads", variant.default_heads);
  const Index kv_heads =
      config.is_null("num_key_value_heads")
          ? heads
          : config.count("num_key_value_heads", variant.default_kv_heads.value_or(heads));
  const Index size =
      count_head_features(config, "head_dim", variant.default_head_size.value_or(hidden / heads));
  if (heads % kv_heads != 0) {
    throw config.error("num_key_value_heads", "does not divide 'num_attention_heads'",
                       kWrongConfig);
  }
  if (size < 1) throw config.error("head_dim", fmt::format("comes to {}", size), kWrongConfig);
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_size = size,
          .score_scale = static_cast<float>(1 / std::sqrt(size))};
}

}  // namespace

void add_attention(BlockSpec& block, NormSpec norm, std::vector<LinearSpec> inputs,
                   const AttentionOp& attention, LinearSpec output, ResidualOp add) {
  const Producer values{block.sites.size(), attention.is_latent ? attention.heads : 1,
                        attention.value_size, attention.heads / attention.kv_heads};
  block.sites.push_back({kResidual, std::move(norm), std::move(inputs), attention});
  block.sites.push_back({kInner, {}, {std::move(output)}, std::move(add), values});
}

void add_mlp(BlockSpec& block, std::optional<NormSpec> norm, std::vector<LinearSpec> inputs,
             Activation function, LinearSpec output, Op last) {
  const bool is_gated = inputs.size() > 1 || inputs.front().rows != output.columns;
  const auto up = is_gated ? std::optional(Producer{block.sites.size()}) : std::nullopt;
  block.sites.push_back(
      {kResidual, std::move(norm), std::move(inputs), ActivationOp{function, output.columns}});
  block.sites.push_back({kInner, {}, {std::move(output)}, std::move(last), up});
}

Decoder::Decoder(const Fields& config, const TensorNames& tensors, const Variant& variant)
    : config_(config), tensors_(tensors), variant_(variant) {
  model.hidden = config.count("hidden_size");
  attention = read_heads(config, model.hidden, variant);
  model.vocabulary = config.count("vocab_size", variant.default_vocabulary);
  model.context = config.count("max_position_embeddings", variant.default_context);
  const auto epsilon = static_cast<float>(config.number("rms_norm_eps", variant.default_epsilon));
  const std::string root = root_of(config, tensors);
  model.final_norm = {root + "norm", model.hidden, epsilon, false, variant.gain_offset};
  activation = read_activation(config, variant.activation_key, variant.default_activation, model);
  if (variant.rope) attention.rope = read_rope(config, attention.head_size, *variant.rope, model);
  const bool tied = config.flag("tie_word_embeddings", variant.default_tied);
  describe_embeddings(root + "embed_tokens.weight", tied || !predicts_tokens(config), tensors,
                      model);
  const Index blocks = count_blocks(config, "num_hidden_layers", tensors);
  for (Index i = 0; i < blocks; ++i) model.blocks.push_back({fmt::format("{}layers.{}.", root, i)});
  width = config.count("intermediate_size");
}

NormSpec Decoder::norm(const BlockSpec& block, const char* name) const {
  NormSpec spec = model.final_norm;
  spec.module = block.prefix + name;
  return spec;
}

std::vector<bool> Decoder::sliding_blocks(const std::function<bool(Index)>& by_default) {
  const std::vector<std::string> types = config_.texts("layer_types");
  if (!types.empty() && types.size() != model.blocks.size()) {
    throw config_.error("layer_types", "does not have one entry for each layer", kWrongConfig);
  }
  std::vector<bool> slides;
  for (Index i = 0; i < std::ssize(model.blocks); ++i) {
    slides.push_back(types.empty() ? by_default(i) : types[i] == "sliding_attention");
    if (!types.empty() && !slides.back() && types[i] != "full_attention")
      mark_unsupported(config_, "layer_types", "holds '" + types[i] + "'", model);
  }
  return slides;
}

void Decoder::add_attention(BlockSpec& block, ResidualOp add) const {
  AttentionOp own = attention;
  own.module = block.prefix + "self_attn";
  if (variant_.head_norms) {
    own.query_norm = norm(block, "self_attn.q_norm");
    own.key_norm = norm(block, "self_attn.k_norm");
    own.query_norm->size = own.key_norm->size = own.head_size;
  }
  const auto input = [&](const char* name, Index heads) {
    return LinearSpec{own.module + name, heads * own.head_size, model.hidden, variant_.qkv_bias};
  };
  shardpress::add_attention(
      block, norm(block, "input_layernorm"),
      {input(".q_proj", own.heads), input(".k_proj", own.kv_heads), input(".v_proj", own.kv_heads)},
      own, {own.module + ".o_proj", model.hidden, own.heads * own.head_size, variant_.output_bias},
      std::move(add));
}

void Decoder::add_gated_mlp(BlockSpec& block, std::optional<NormSpec> norm,
                            const std::string& prefix, const ExpertNames& names, Index features,
                            bool bias, Op last) const {
  shardpress::add_mlp(block, std::move(norm),
                      {{prefix + names.gate, features, model.hidden, bias},
                       {prefix + names.up, features, model.hidden, bias}},
                      activation, {prefix + names.down, model.hidden, features, bias},
                      std::move(last));
}

void Decoder::add_mlp(BlockSpec& block, const char* norm_name, ResidualOp add) const {
  add_gated_mlp(block, norm(block, norm_name), block.prefix + "mlp.", kUsualNames, width,
                variant_.mlp_bias, std::move(add));
}

void Decoder::check_mixture(const MixtureShape& shape) const {
  // Counted over all blocks, or a few tensors could have the square of their number described.
  const auto is_mixed = [](const BlockSpec& block) { return block.mixture.has_value(); };
  if ((std::ranges::count_if(model.blocks, is_mixed) + 1) * shape.experts > tensors_.count) {
    throw config_.error(
        "model_type",
        fmt::format("calls for {} experts, and the weights hold fewer", shape.experts),
        kWrongConfig);
  }
  const RouterRule& rule = shape.rule;
  if (shape.experts % rule.groups != 0 || rule.kept_groups > rule.groups) {
    throw config_.error("n_group", "does not divide the experts, or is less than 'topk_group'",
                        kWrongConfig);
  }
  if (rule.top_k > shape.experts / rule.groups * rule.kept_groups) {
    throw config_.error("num_experts_per_tok", "exceeds the experts that can be chosen",
                        kWrongConfig);
  }
}

MixtureSpec& Decoder::add_mixture(BlockSpec& block, const MixtureShape& shape) const {
  check_mixture(shape);
  const std::string prefix = block.prefix + shape.names.mixture + ".";
  MixtureSpec& mixture = block.mixture.emplace(MixtureSpec{block.sites.size(),
                                                           norm(block, kMlpNorm),
                                                           prefix + shape.router + ".weight",
                                                           {},
                                                           shape.rule});
  if (shape.shared_experts > 0) {
    add_gated_mlp(block, mixture.norm, prefix + "shared_experts.", shape.names,
                  shape.width * shape.shared_experts, false, ResidualOp{});
  }
  mixture.experts.resize(shape.experts);
  for (Index i = 0; i < shape.experts; ++i) {
    BlockSpec& expert = mixture.experts[i] = {fmt::format("{}experts.{}.", prefix, i), true};
    add_gated_mlp(expert, {}, expert.prefix, shape.names, shape.width, false, StoreOp{{kResidual}});
  }
  return mixture;
}

Activation read_activation(const Fields& config, const std::string& key,
                           const std::string& fallback, Architecture& model) {
  const std::string name = config.text(key, fallback);
  const auto* found = std::ranges::find(kActivations, name, &NamedActivation::name);
  if (found != kActivations.end()) return found->function;
  mark_unsupported(config, key, "is '" + name + "'", model);
  return {};
}

Index read_window(const Fields& config) {
  constexpr Index kDefaultWindow = 4096;
  return config.is_null("sliding_window") ? 0 : config.count("sliding_window", kDefaultWindow);
}

void describe_embeddings(const std::string& embedding, bool tied, const TensorNames& tensors,
                         Architecture& model) {
  const std::string head = "lm_head.weight";
  model.head = tied && !tensors.contains(head) ? embedding : head;
  model.embedding = tied && !tensors.contains(embedding) ? model.head : embedding;
}

std::string key_or_alias(const Fields& config, const char* key, const char* alias) {
  return config.has(alias) ? alias : key;
}

Index count_blocks(const Fields& config, const std::string& key, const TensorNames& tensors) {
  const Index blocks = config.count_up_to(limits::kBlocks, "blocks", key);
  if (blocks > tensors.count) {
    throw config.error(
        key,
        fmt::format("is {}, but the weights hold {}", blocks, counted(tensors.count, "tensor")),
        kWrongConfig);
  }
  return blocks;
}

Index count_heads(const Fields& config, const std::string& key, std::optional<Index> fallback) {
  return config.count_up_to(limits::kHeads, "heads", key, fallback);
}

Index count_head_features(const Fields& config, const std::string& key, Index fallback) {
  return config.count_up_to(limits::kHeadSize, "features in a head", key, fallback);
}

Index count_shared_experts(const Fields& config, const std::string& key, Index fallback) {
  const Index count = config.integer(key, fallback);
  config.check_limit(key, count, limits::kSharedExperts, "shared experts");
  return count;
}

}  // namespace shardpress
