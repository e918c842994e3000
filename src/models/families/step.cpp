// Step 3.5 and 3.7: a gate for each head, and heads, RoPE and limits that differ by block.
#include <cmath>
#include <sstream>

#include "models/decoder.h"

namespace shardpress {
namespace {

std::vector<bool> read_step_mixtures(Decoder& decoder) {
  const Fields& config = decoder.config();
  constexpr const char* kListed = "moe_layers_enum";
  std::vector<double> listed;
  if (config.is_text(kListed)) {
    std::istringstream text(config.text(kListed));
    for (double number = 0; text >> number; text.ignore()) listed.push_back(number);
  } else {
    listed = config.numbers(kListed);
  }
  return decoder.sparse_blocks([&](Index i) {
    return config.has(kListed) ? std::ranges::count(listed, static_cast<double>(i)) > 0 : i >= 3;
  });
}

// The releases have a base and a share for each block.
Rope read_step_rope(Decoder& decoder, Index block, bool slides) {
  const Fields& config = decoder.config();
  if (config.has_content("use_rope_layers"))
    mark_unsupported(config, "use_rope_layers", "is set", decoder.model);
  if (slides && config.has_content("rope_scaling") &&
      config.texts("yarn_only_types") != std::vector<std::string>{"full_attention"})
    mark_unsupported(config, "yarn_only_types", "lets sliding windows be scaled", decoder.model);
  const std::vector<double> shares = numbers_by_block(decoder, "partial_rotary_factors");
  const double base = config.is_list("rope_theta") && config.has_content("rope_theta")
                          ? numbers_by_block(decoder, "rope_theta")[block]
                          : config.positive("rope_theta", 1e4);
  return read_rope_of_kind(config, slides, decoder.attention.head_size,
                           {base, shares.empty() ? 1 : shares[block]}, decoder.model);
}

void add_step_attention(Decoder& decoder, Index number, bool slides) {
  const Fields& config = decoder.config();
  BlockSpec& block = decoder.model.blocks[number];
  AttentionOp op = decoder.attention_of(block);
  if (slides) {
    op.heads = count_heads(
        config, "num_sliding_attention_heads",
        count_heads(config.object("attention_other_setting"), "num_attention_heads", op.heads));
    op.window = config.has("sliding_window") ? read_window(config) : 0;
  }
  op.heads = count_heads(layer_settings(decoder, number, {"num_attention_heads"}),
                         "num_attention_heads", op.heads);
  check_divides(config, "num_key_value_heads", op.kv_heads, op.heads, "the heads of every layer");
  op.rope = read_step_rope(decoder, number, slides);
  const bool by_head =
      config.is_text("gating") ? config.text("gating") == "per-head" : config.flag("gating", true);
  op.gates = RowSource::of_layer(0, op.heads * (by_head ? 1 : op.head_size));
  decoder.add_attention(block, op, {{op.module + ".g_proj", op.gates.count, decoder.model.hidden}});
}

// The lists of the releases go on past the last block.
bool lists_prediction_layer(const Decoder& decoder) {
  const Fields& config = decoder.config();
  const auto stops_short = [&](const char* key) {
    return config.is_list(key) && std::ssize(config.numbers(key)) == decoder.blocks();
  };
  return std::ssize(config.texts("layer_types")) > decoder.blocks() &&
         std::ranges::none_of(std::array{"rope_theta", "partial_rotary_factors", "swiglu_limits",
                                         "swiglu_limits_shared"},
                              stops_short);
}

Architecture describe_step(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = 128000,
                   .default_kv_heads = config.count("num_attention_groups", 8),
                   .default_head_size = 128,
                   .default_epsilon = 1e-5,
                   .activation_key = nullptr,
                   .rope = {},
                   .gain_offset = 1,
                   .qkv_bias = bias,
                   .output_bias = bias,
                   .mlp_bias = config.flag("mlp_bias", false),
                   .head_norms = HeadNorms::kEach});
  decoder.assume("moe_router_activation", "sigmoid");
  for (const char* key : {"use_moe_router_bias", "norm_expert_weight", "use_head_wise_attn_gate"})
    decoder.assume(key, true);
  decoder.attention.score_scale = static_cast<float>(
      1 / std::sqrt(config.positive("query_pre_attn_scalar",
                                    static_cast<double>(decoder.attention.head_size))));
  const auto count = [&](const char* key, const char* alias, Index fallback) {
    return config.count(key_or_alias(config, key, alias), fallback);
  };
  MixtureShape shape{
      .expert = {config.count("moe_intermediate_size", 1280),
                 {"moe", "gate_proj", "up_proj", "down_proj"}},
      .experts = count("n_routed_experts", "moe_num_experts", 288),
      .rule = {.top_k = static_cast<int>(count("num_experts_per_tok", "moe_top_k", 8)),
               .scoring = Scoring::kSigmoid,
               .scale = static_cast<float>(config.number("moe_router_scaling_factor", 1))},
      .bias = "router_bias"};
  const MlpShape dense = decoder.mlp;
  MlpShape shared =
      shared_experts(count("share_expert_dim", "share_expert_dims", 1280), "share_expert");
  shared.bias = dense.bias;

  std::vector<bool> slides = decoder.sliding_blocks([](Index /*block*/) { return false; });
  std::vector<bool> is_sparse = read_step_mixtures(decoder);
  PredictionNames names = decoder.one_more_block();
  names.follows_final_norm = false;
  if (lists_prediction_layer(decoder) && decoder.add_prediction_block(names) != nullptr) {
    slides.push_back(config.texts("layer_types").at(decoder.blocks()) == "sliding_attention");
    is_sparse.push_back(decoder.has(names.prefix + "moe.gate.weight"));
  }
  for (Index i = 0; i < std::ssize(decoder.model.blocks); ++i) {
    const auto clamping = [&](const char* key) {
      const std::vector<double> limits = numbers_by_block(decoder, key);
      return Clamping{limits.empty() ? 0 : static_cast<float>(limits[i]), true};
    };
    add_step_attention(decoder, i, slides[i]);
    shape.expert.clamping = clamping("swiglu_limits");
    if (is_sparse[i]) decoder.add_mixture(decoder.model.blocks[i], shape);
    decoder.mlp = is_sparse[i] ? shared : dense;
    decoder.mlp.clamping = clamping("swiglu_limits_shared");
    decoder.add_mlp(decoder.model.blocks[i]);
  }
  return std::move(decoder.model);
}

}  // namespace

extern const Family kStep35{
    .model_type = "step3p5", .describe = describe_step, .reads_layer_settings = true};
extern const Family kStep37{
    .model_type = "step3p7", .describe = describe_step, .reads_layer_settings = true};

}  // namespace shardpress
