// Nemotron-H: each block is one norm and one mixer, which is Mamba, attention, an MLP or experts.
#include <fmt/format.h>

#include "models/scan_layers.h"

namespace shardpress {
namespace {

/// A letter for each block, as the releases give them: M, *, - or E.
std::string read_pattern(const Fields& config, const char* list_key, const char* pattern_key,
                         const char* fallback) {
  const std::map<std::string, char> letters{
      {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
      {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
  std::string pattern;
  for (const std::string& type : config.texts(list_key))
    pattern += letters.contains(type) ? letters.at(type) : '?';
  const char* key = pattern.empty() ? pattern_key : list_key;
  if (pattern.empty()) pattern = config.text(pattern_key, fallback);
  config.check_limit(key, std::ssize(pattern), limits::kBlocks, "blocks");
  if (pattern.empty() || pattern.find_first_not_of("M*-E") != pattern.npos)
    throw config.error(key, "names a layer that is not Mamba, attention, an MLP or experts",
                       kWrongConfig);
  return pattern;
}

MambaShape read_nemotron_mamba(Decoder& decoder) {
  const Fields& config = decoder.config();
  const auto key = std::bind_front(key_or_alias, std::cref(config));
  MambaShape shape{
      .heads = count_heads(config, "mamba_num_heads", 128),
      .head_size = count_head_features(config, "mamba_head_dim", 64),
      .state = count_head_features(config, "ssm_state_size", 128),
      .groups = count_heads(config, key("n_groups", "mamba_n_groups"), 8),
      .taps = count_head_features(config, key("conv_kernel", "mamba_d_conv"), 4),
      .activation = read_activation(config, "mamba_hidden_act", "silu", decoder.model),
      // NVIDIA's code and the engines use `time_step_min` only to initialize the model.
      .decay_rule = read_step_limits(config, key("time_step_limit", "mamba_dt_limit")),
      .has_bias = config.flag("use_bias", false),
      .has_convolution_bias = config.flag(key("use_conv_bias", "mamba_conv_bias"), true)};
  check_divides(config, "n_groups", shape.groups, shape.heads, "'mamba_num_heads'");
  shape.norm_groups = shape.groups;
  return shape;
}

void add_nemotron_mixture(Decoder& decoder, BlockSpec& block) {
  const Fields& config = decoder.config();
  MixtureShape shape = read_deepseek_mixture(decoder, {7688, 8, 2, 1});
  shape.expert.names = decoder.mlp.names;
  shape.shared = {config.count("moe_shared_expert_intermediate_size", 7688),
                  {"shared_experts", nullptr, "up_proj", "down_proj"},
                  decoder.mlp.bias};
  if (config.has("moe_latent_size")) shape.features = config.count("moe_latent_size");
  MixtureSpec& mixture = decoder.add_mixture(block, shape, "norm");
  if (!shape.features) return;
  const Index hidden = decoder.model.hidden;
  mixture.is_latent = true;
  mixture.into = kRouted;
  block.sites[mixture.position].store(
      {block.prefix + "mixer.fc1_latent_proj", *shape.features, hidden, decoder.mlp.bias},
      kExpertInput);
  block.await_experts();
  block.sites.push_back(
      {kRouted,
       {},
       {{block.prefix + "mixer.fc2_latent_proj", hidden, *shape.features, decoder.mlp.bias}},
       ResidualOp()});
}

void add_mixer(Decoder& decoder, BlockSpec& block, char letter) {
  if (letter == '-') return decoder.add_mlp(block, "norm");
  if (letter == 'E') return add_nemotron_mixture(decoder, block);
  const NormSpec norm = decoder.norm(block, "norm");
  if (letter == 'M') return add_mamba(decoder, block, norm, "mixer", read_nemotron_mamba(decoder));
  const AttentionOp op = decoder.attention_of(block, "mixer");
  add_attention(block, norm, decoder.inputs_of(op), op, decoder.output_of(op));
}

Architecture describe_nemotron_h(const Fields& config, const TensorNames& tensors) {
  const std::string pattern =
      read_pattern(config, "layers_block_type", "hybrid_override_pattern", "ME*-");
  Decoder decoder(config, tensors,
                  {.default_context = 4096,
                   .default_kv_heads = 8,
                   .default_head_size = 128,
                   .default_epsilon = 1e-5,
                   .activation_key = "mlp_hidden_act",
                   .default_activation = "relu2",
                   .epsilon_key = "layer_norm_epsilon",
                   .rope = {},
                   .mlp_bias = config.flag("mlp_bias", false),
                   .names = {"backbone.", "embeddings.weight", "norm_f"},
                   .blocks = std::ssize(pattern)});
  decoder.assume("attention_bias", false);
  if (config.has("sliding_window"))
    mark_unsupported(config, "sliding_window", "is set", decoder.model);
  decoder.mlp.names = {"mixer", nullptr, "up_proj", "down_proj"};
  for (Index i = 0; i < decoder.blocks(); ++i)
    add_mixer(decoder, decoder.model.blocks[i], pattern[i]);

  if (decoder.add_prediction_block({"mtp.layers.0."}) == nullptr) return std::move(decoder.model);
  const std::string further =
      read_pattern(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E");
  for (std::size_t i = 0; i < further.size(); ++i) {
    if (i > 0) decoder.model.blocks.push_back({fmt::format("mtp.layers.{}.", i)});
    add_mixer(decoder, decoder.model.blocks.back(), further[i]);
  }
  return std::move(decoder.model);
}

}  // namespace

extern const Family kNemotronH{"nemotron_h", describe_nemotron_h};

}  // namespace shardpress
