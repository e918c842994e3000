// Llama, and the families that differ little from it.

#include "models/decoder.h"

namespace shardpress {
namespace {

constexpr ExpertNames kMixtralNames{"block_sparse_moe", "w1", "w3", "w2"};

// Despite its name, the list has a 1 for each block that has RoPE.
std::vector<bool> rotating_blocks(const Decoder& decoder) {
  const std::vector<double> listed = numbers_by_block(decoder, "no_rope_layers");
  const Index period = decoder.config().count("no_rope_layer_interval", 4);
  std::vector<bool> rotates(decoder.blocks());
  for (Index i = 0; i < decoder.blocks(); ++i)
    rotates[i] = listed.empty() ? (i + 1) % period != 0 : listed[i] != 0;
  return rotates;
}

// Wrappers such as LLaVA and Idefics save only the sizes that differ from the 7B model's.
Variant with_sizes_of_7b(Variant variant, const TensorNames& tensors, Index width) {
  if (tensors.wrapper == nullptr) return variant;
  variant.default_vocabulary = 32000;
  variant.default_hidden = 4096;
  variant.default_width = width;
  variant.default_heads = 32;
  variant.default_blocks = 32;
  return variant;
}

Architecture describe_llama(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  with_sizes_of_7b({.default_context = 2048,
                                    .qkv_bias = bias,
                                    .output_bias = bias,
                                    .mlp_bias = config.flag("mlp_bias", false)},
                                   tensors, 11008));
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

Architecture describe_mistral(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(
      config, tensors,
      with_sizes_of_7b({.default_context = 131072, .default_kv_heads = 8}, tensors, 14336));
  const Index window = read_window(config);
  const std::vector<bool> slides = decoder.sliding_blocks([](Index /*block*/) { return true; });
  for (std::size_t i = 0; i < slides.size(); ++i) {
    decoder.attention.window = slides[i] ? window : 0;
    decoder.add_attention(decoder.model.blocks[i]);
    decoder.add_mlp(decoder.model.blocks[i]);
  }
  return std::move(decoder.model);
}

Architecture describe_mixtral(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors,
                  {.default_context = 131072,
                   .default_kv_heads = 8,
                   .default_epsilon = 1e-5,
                   .rope = RopeStyle{.default_base = 1e6}});
  const MixtureShape shape{
      .expert = {decoder.mlp.width, kMixtralNames},
      .experts = config.count("num_local_experts", config.count("num_experts", 8)),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 2))}};
  decoder.attention.window = config.has("sliding_window") ? read_window(config) : 0;
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mixture(block, shape);
  }
  return std::move(decoder.model);
}

Architecture describe_ministral3(const Fields& config, const TensorNames& tensors) {
  const RopeStyle style{.default_settings =
                            R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
      "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1,
      "llama_4_scaling_beta": 0.1})"};
  Decoder decoder(config, tensors,
                  {.default_context = 262144,
                   .default_kv_heads = 8,
                   .default_head_size = 128,
                   .default_epsilon = 1e-5,
                   .rope = style});
  decoder.attention.temperature = read_temperature(config, style);
  decoder.attention.window = config.has("sliding_window") ? read_window(config) : 0;
  for (BlockSpec& block : decoder.model.blocks) {
    decoder.add_attention(block);
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

Architecture describe_phi3(const Fields& config, const TensorNames& tensors) {
  Decoder decoder(config, tensors,
                  {.default_context = 4096,
                   .default_epsilon = 1e-5,
                   .rope = RopeStyle{.default_share = 1, .is_always_long = true}});
  decoder.attention.window = config.has("sliding_window") ? read_window(config) : 0;
  decoder.mlp.names = {"mlp", "gate_up_proj", nullptr, "down_proj"};
  for (BlockSpec& block : decoder.model.blocks) {
    const AttentionOp op = decoder.attention_of(block);
    add_attention(block, decoder.input_norm(block),
                  {{op.module + ".qkv_proj", (op.heads + 2 * op.kv_heads) * op.head_size,
                    decoder.model.hidden}},
                  op, decoder.output_of(op));
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

// Its norms come after the sublayers, and span all heads of queries and keys.
template <int Version>
Architecture describe_olmo(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = 2048,
                   .default_epsilon = 1e-5,
                   .rope = Version == 2 ? std::optional(RopeStyle()) : std::nullopt,
                   .qkv_bias = bias,
                   .output_bias = bias,
                   .head_norms = HeadNorms::kAcross,
                   .has_input_norms = false});
  const std::vector<bool> slides = decoder.sliding_blocks([](Index i) { return (i + 1) % 4 != 0; });
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    AttentionOp& op = decoder.attention;
    if (Version == 3) {
      op.window = slides[i] ? read_window(config) : 0;
      op.rope = read_rope_of_kind(config, slides[i], op.head_size,
                                  {config.positive("rope_theta", 5e5)}, decoder.model);
    }
    decoder.add_attention(block, ResidualOp{decoder.norm(block, "post_attention_layernorm")});
    decoder.add_mlp(block, "", ResidualOp{decoder.norm(block, "post_feedforward_layernorm")});
  }
  return std::move(decoder.model);
}

Architecture describe_smollm3(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = 32768,
                   .default_kv_heads = 4,
                   .default_tied = true,
                   .rope = RopeStyle{.default_base = 2e6},
                   .qkv_bias = bias,
                   .output_bias = bias,
                   .mlp_bias = config.flag("mlp_bias", false)});
  const std::vector<bool> rotates = rotating_blocks(decoder);
  const Index window = config.has("sliding_window") ? read_window(config) : 0;
  const std::vector<bool> slides = decoder.sliding_blocks(
      [&](Index i) { return config.flag("use_sliding_window", false) && !rotates[i]; });
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    AttentionOp op = decoder.attention_of(block);
    op.window = slides[i] ? window : 0;
    if (!rotates[i]) op.rope.reset();
    decoder.add_attention(block, op);
    decoder.add_mlp(block);
  }
  return std::move(decoder.model);
}

// Blocks without RoPE see all tokens, at a temperature. The others see chunks.
AttentionOp llama4_attention(const Decoder& decoder, const BlockSpec& block, bool rotates) {
  const Fields& config = decoder.config();
  AttentionOp op = decoder.attention_of(block);
  if (!rotates) {
    op.rope.reset();
    // The first releases have a number here.
    if (config.is_number("attn_temperature_tuning") ? config.number("attn_temperature_tuning") != 0
                                                    : config.flag("attn_temperature_tuning", true))
      op.temperature = {config.number("attn_scale", 0.1), config.count("floor_scale", 8192), 1};
  } else if (config.flag("use_qk_norm", true)) {
    // These norms follow RoPE, so they undo its amplitude.
    op.query_norm = op.key_norm = decoder.bare_norm(op.head_size);
    op.rope.value().amplitude = 1;
  }
  return op;
}

Architecture describe_llama4(const Fields& config, const TensorNames& tensors) {
  const bool bias = config.flag("attention_bias", false);
  Decoder decoder(config, tensors,
                  {.default_context = 131072,
                   .default_kv_heads = 8,
                   .default_head_size = 128,
                   .default_epsilon = 1e-5,
                   .rope = RopeStyle{.default_base = 5e5, .interleaved = true},
                   .qkv_bias = bias,
                   .output_bias = bias});
  constexpr ExpertNames kNames{"feed_forward", "gate_proj", "up_proj", "down_proj"};
  const MixtureShape shape{
      .expert = {decoder.mlp.width, kNames},
      .experts = config.count("num_local_experts", 16),
      .rule = {.top_k = static_cast<int>(config.count("num_experts_per_tok", 1)),
               .scoring = Scoring::kSigmoid,
               .normalizes = false,
               .chooses_by_logit = true},
      .shared = shared_experts(decoder.mlp.width, "shared_expert"),
      .router = "router"};
  decoder.mlp = {config.count("intermediate_size_mlp", 16384), kNames};
  const std::vector<bool> rotates = rotating_blocks(decoder);
  const std::vector<bool> is_chunked = decoder.blocks_of_type(
      "layer_types", "chunked_attention", "full_attention", [&](Index i) { return rotates[i]; });
  const Index chunk =
      config.is_null("attention_chunk_size") ? 0 : config.count("attention_chunk_size", 8192);
  const std::vector<double> listed = config.numbers("moe_layers");
  const Index step = config.count("interleave_moe_layer_step", 1);
  for (Index i = 0; i < decoder.blocks(); ++i) {
    BlockSpec& block = decoder.model.blocks[i];
    decoder.attention.chunk = is_chunked[i] ? chunk : 0;
    decoder.add_attention(block, llama4_attention(decoder, block, rotates[i]));
    if (config.has("moe_layers") ? std::ranges::count(listed, static_cast<double>(i)) > 0
                                 : (i + 1) % step == 0) {
      decoder.add_mixture(block, shape).weighs_input = true;
    } else {
      decoder.add_mlp(block);
    }
  }
  return std::move(decoder.model);
}

constexpr std::array<std::string_view, 1> kLlama4Dense{"self_attn"};

}  // namespace

extern const Family kLlama4{"llama4", describe_llama4, {}, kLlama4Dense};
extern const Family kMinistral3{"ministral3", describe_ministral3};
extern const Family kOlmo2{"olmo2", describe_olmo<2>};
extern const Family kOlmo3{"olmo3", describe_olmo<3>};
extern const Family kPhi3{"phi3", describe_phi3};
extern const Family kSmolLm3{"smollm3", describe_smollm3};
extern const Family kLlama{"llama", describe_llama, {}, {}, false};
extern const Family kMistral{"mistral", describe_mistral, {}, {}, false};
extern const Family kMixtral{"mixtral", describe_mixtral, ExpertStorage{.split = kMixtralNames}};

}  // namespace shardpress
