#pragma once

// The parts from which a family composes its blocks.

#include "base/remedies.h"
#include "models/family.h"
#include "models/rope.h"

namespace shardpress {

/// Appends attention's two sites to a block. `inputs` are q, k and v, or one layer that holds them.
void add_attention(BlockSpec& block, NormSpec norm, std::vector<LinearSpec> inputs,
                   const AttentionOp& attention, LinearSpec output, ResidualOp add = {});

/// Appends an MLP's two sites to a block. `inputs` are the gate and up, or one layer.
void add_mlp(BlockSpec& block, std::optional<NormSpec> norm, std::vector<LinearSpec> inputs,
             Activation function, LinearSpec output, Op last = ResidualOp{});

/// How a family differs from Llama.
struct Variant {
  // What transformers assumes where the config is silent.
  Index default_context;
  std::optional<Index> default_vocabulary;
  std::optional<Index> default_heads;
  std::optional<Index> default_kv_heads;
  std::optional<Index> default_head_size;
  double default_epsilon = 1e-6;
  bool default_tied = false;
  const char* activation_key = "hidden_act";
  const char* default_activation = "silu";
  /// Nothing if the family reads RoPE for itself.
  std::optional<RopeStyle> rope = RopeStyle();

  /// See `NormSpec::gain_offset`.
  float gain_offset = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// Whether query and key heads have norms.
  bool head_norms = false;
};

/// What all the mixtures of a model are like.
struct MixtureShape {
  /// The inner features of one expert.
  Index width;
  Index experts;
  RouterRule rule;
  Index shared_experts = 0;
  ExpertNames names = kUsualNames;
  /// The router's module, within the one that holds the experts.
  const char* router = "gate";
};

/// Describes a model that has Llama's config keys and tensor names. Its blocks start with no sites.
class Decoder {
 public:
  Decoder(const Fields& config, const TensorNames& tensors, const Variant& variant);

  Architecture model;
  /// The attention that `add_attention` appends. A family may change it from block to block.
  AttentionOp attention;
  Activation activation;
  /// The inner features of a dense MLP.
  Index width;

  /// A norm of the residual stream, under the block's prefix.
  [[nodiscard]] NormSpec norm(const BlockSpec& block, const char* name) const;
  /// Whether each block's attention has a sliding window: as `layer_types` says or, without that
  /// key, as `by_default` does.
  [[nodiscard]] std::vector<bool> sliding_blocks(const std::function<bool(Index)>& by_default);

  void add_attention(BlockSpec& block, ResidualOp add = {}) const;
  void add_mlp(BlockSpec& block, const char* norm_name = kMlpNorm, ResidualOp add = {}) const;
  MixtureSpec& add_mixture(BlockSpec& block, const MixtureShape& shape) const;

  static constexpr const char* kMlpNorm = "post_attention_layernorm";

 private:
  void add_gated_mlp(BlockSpec& block, std::optional<NormSpec> norm, const std::string& prefix,
                     const ExpertNames& names, Index features, bool bias, Op last) const;
  void check_mixture(const MixtureShape& shape) const;

  const Fields& config_;
  const TensorNames& tensors_;
  Variant variant_;
};

/// In a block of ERNIE, the tensor that is added to the router's scores.
constexpr const char* kErnieBias = "mlp.moe_statics.e_score_correction_bias";

[[nodiscard]] Activation read_activation(const Fields& config, const std::string& key,
                                         const std::string& fallback, Architecture& model);
/// 4096 tokens by default, and 0 for no limit.
[[nodiscard]] Index read_window(const Fields& config);

/// Names the embedding and the head. If they are tied, either may stand in for the other.
void describe_embeddings(const std::string& embedding, bool tied, const TensorNames& tensors,
                         Architecture& model);

/// The name to read of a setting that has two. As in transformers, the alias wins.
[[nodiscard]] std::string key_or_alias(const Fields& config, const char* key, const char* alias);

// These counts are held to the `limits`, which keep their products small.
[[nodiscard]] Index count_blocks(const Fields& config, const std::string& key,
                                 const TensorNames& tensors);
[[nodiscard]] Index count_heads(const Fields& config, const std::string& key,
                                std::optional<Index> fallback = {});
[[nodiscard]] Index count_head_features(const Fields& config, const std::string& key,
                                        Index fallback);
[[nodiscard]] Index count_shared_experts(const Fields& config, const std::string& key,
                                         Index fallback);

}  // namespace shardpress
