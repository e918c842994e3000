#pragma once

// The descriptions of the families, and what they have in common.

#include "base/remedies.h"
#include "models/architecture.h"

namespace shardpress {

[[nodiscard]] Architecture describe_llama(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_mistral(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_qwen2(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_qwen3(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_gpt2(const Fields& config, const TensorNames& tensors);

[[nodiscard]] Architecture describe_mixtral(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_qwen3_moe(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_ernie(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_ernie_moe(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_deepseek(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_glm(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_glm4(const Fields& config, const TensorNames& tensors);
[[nodiscard]] Architecture describe_chatglm(const Fields& config, const TensorNames& tensors);

struct RopeStyle {
  /// What transformers assumes where the config is silent.
  double default_base = 10000;
  /// The same for the share of a head that turns, if the family reads that.
  std::optional<double> default_share;
  bool interleaved = false;
};
/// Reads the rotary settings, in the spelling of transformers 4 or 5, for heads of `size` features.
/// Needs `context`.
void describe_rope(const Fields& config, Index size, const RopeStyle& style, Architecture& model);
/// Radians per position, before any stretch.
[[nodiscard]] std::vector<float> rope_frequencies(Index pairs, double base);
/// What DeepSeek multiplies attention's scores by in a stretched context.
[[nodiscard]] double rope_score_gain(const Fields& config);

/// How a family differs from Llama.
struct Variant {
  // What transformers assumes where the config is silent.
  Index default_context;
  std::optional<Index> default_kv_heads;
  std::optional<Index> default_head_size;
  double default_epsilon = 1e-6;
  bool default_tied = false;
  RopeStyle rope;

  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
};
[[nodiscard]] Architecture describe_like_llama(const Fields& config, const TensorNames& tensors,
                                               const Variant& variant);

/// In a block of ERNIE, what is added to the router's scores.
constexpr const char* kErnieBias = "mlp.moe_statics.e_score_correction_bias";

/// Of the module in a block that holds the MLP or mixture, and of an MLP's layers.
struct ExpertNames {
  const char* mixture;
  const char* gate;
  const char* up;
  const char* down;
};
constexpr ExpertNames kUsualNames{"mlp", "gate_proj", "up_proj", "down_proj"};
constexpr ExpertNames kMixtralNames{"block_sparse_moe", "w1", "w3", "w2"};

struct MlpShape {
  Index hidden;
  Index width;
  bool has_bias = false;
};
/// Gives a block a gated MLP whose layers' names start with `prefix`.
void describe_mlp(const std::string& prefix, MlpShape shape, const ExpertNames& names,
                  BlockSpec& block);

/// What all the mixtures of a model are like.
struct MixtureShape {
  Index hidden;
  /// Of one expert.
  Index width;
  Index experts;
  RouterRule rule;
  Index shared_experts = 0;
  ExpertNames names = kUsualNames;
};
/// Replaces the MLP of one of the model's blocks by a mixture, and returns that.
MixtureSpec& describe_mixture(const Fields& config, const TensorNames& tensors,
                              const MixtureShape& shape, const Architecture& model,
                              BlockSpec& block);
[[nodiscard]] Index count_shared_experts(const Fields& config, const std::string& key,
                                         Index fallback);

void describe_activation(const Fields& config, const std::string& key, const std::string& fallback,
                         Architecture& model);

/// Names the embedding and the head. If they are tied, either may stand in for the other.
void describe_embeddings(const std::string& embedding, bool tied, const TensorNames& tensors,
                         Architecture& model);

/// False for a reward model, a classifier or a bare backbone. Calibration stops short of any head,
/// so those are described as if theirs were the embedding.
[[nodiscard]] bool predicts_tokens(const Fields& config);

/// Why the model is not the causal decoder that its family stands for, if it is not.
[[nodiscard]] std::optional<InputError> why_unusual_decoder(const Fields& config);

/// The name to read of a setting that has two. As in transformers, the alias wins.
[[nodiscard]] std::string key_or_alias(const Fields& config, const char* key, const char* alias);

/// The number of blocks, which cannot exceed the number of tensors.
[[nodiscard]] Index count_blocks(const Fields& config, const std::string& key,
                                 const TensorNames& tensors);

/// Both apply the `limits`, which keep the products of these small.
[[nodiscard]] Index count_heads(const Fields& config, const std::string& key);
[[nodiscard]] Index count_head_features(const Fields& config, const std::string& key,
                                        Index fallback);

/// Records that the forward pass cannot honour a setting.
void mark_unsupported(const Fields& config, const std::string& key, const std::string& problem,
                      Architecture& model);

}  // namespace shardpress
