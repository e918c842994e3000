#pragma once

// The parts from which a family composes its blocks.

#include "base/remedies.h"
#include "models/family.h"
#include "models/root_names.h"
#include "models/rope.h"

namespace shardpress {

/// Appends attention's two sites to a block. Unless the op says where its queries are, `inputs` end
/// with q, k and v, or are one layer that holds them.
void add_attention(BlockSpec& block, std::optional<NormSpec> norm, std::vector<LinearSpec> inputs,
                   AttentionOp attention, LinearSpec output, ResidualOp add = {});

/// Appends an MLP's two sites to a block. `inputs` are the gate and up, or one layer.
void add_mlp(BlockSpec& block, std::optional<NormSpec> norm, std::vector<LinearSpec> inputs,
             Activation function, LinearSpec output, Op last = ResidualOp{},
             Clamping clamping = {});

enum class HeadNorms : std::uint8_t { kNone, kEach, kAcross };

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

  /// Null if the family reads no such key.
  const char* activation_key = "hidden_act";
  const char* default_activation = "silu";
  const char* head_size_key = "head_dim";
  const char* width_key = "intermediate_size";
  const char* epsilon_key = "rms_norm_eps";
  /// Nothing if the family reads RoPE for itself.
  std::optional<RopeStyle> rope = RopeStyle();
  /// See `NormSpec::gain_offset`.
  float gain_offset = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// The norms of queries and keys.
  HeadNorms head_norms = HeadNorms::kNone;
  /// Whether each head's query is followed by the gate of its output.
  bool gated_queries = false;
  /// Whether a sublayer reads its input through a norm.
  bool has_input_norms = true;

  RootNames names;
  /// The number of blocks, if no key gives it.
  std::optional<Index> blocks;
  /// Also assumed where the config is silent.
  std::optional<Index> default_hidden;
  std::optional<Index> default_width;
  std::optional<Index> default_blocks;
};

struct MlpShape {
  /// The inner features; 0 if there is no such MLP.
  Index width = 0;
  ExpertNames names = kUsualNames;
  bool bias = false;
  Clamping clamping;
};

/// Shared experts, with the usual names.
[[nodiscard]] inline MlpShape shared_experts(Index width, const char* module = "shared_experts") {
  return {width, {module, kUsualNames.gate, kUsualNames.up, kUsualNames.down}};
}

/// What a mixture is like. Its names are within the module that holds the experts.
struct MixtureShape {
  MlpShape expert;
  Index experts;
  RouterRule rule;
  MlpShape shared;
  const char* router = "gate";
  /// The tensor for `MixtureSpec::bias`, and the layer whose sigmoid scales the shared experts.
  const char* bias = nullptr;
  const char* shared_gate = nullptr;
  /// What the experts read and write, if that is not the residual stream's width.
  std::optional<Index> features;
};

/// The names of a layer that predicts a further token.
struct PredictionNames {
  std::string prefix;
  std::string embedding_norm = prefix + "enorm";
  std::string hidden_norm = prefix + "hnorm";
  std::string projection = prefix + "eh_proj";
  /// Whether it reads the model's hidden states after their last norm.
  bool follows_final_norm = true;
};

/// Describes a model that has Llama's config keys and tensor names. Its blocks start with no sites.
class Decoder {
 public:
  Decoder(const Fields& config, const TensorNames& tensors, const Variant& variant);

  Architecture model;
  /// The attention that `add_attention` appends. A family may change it from block to block.
  AttentionOp attention;
  Activation activation = Activation::kSilu;
  /// A dense MLP.
  MlpShape mlp;
  /// How each sublayer's output is added, unless a call says otherwise.
  ResidualOp add;
  /// What the names of the embedding, the blocks and the final norm start with.
  std::string root;

  [[nodiscard]] const Fields& config() const { return config_; }
  [[nodiscard]] Index blocks() const { return blocks_; }
  [[nodiscard]] bool has(const std::string& tensor) const { return tensors_.contains(tensor); }
  /// The first name for which `before` + name + `after` is a tensor, or else the first.
  [[nodiscard]] const char* pick(const std::string& before,
                                 std::initializer_list<const char*> names,
                                 const std::string& after) const;

  /// A norm under the block's prefix, of the residual stream unless it has a size.
  [[nodiscard]] NormSpec norm(const BlockSpec& block, const std::string& name,
                              std::optional<Index> size = {}) const;
  [[nodiscard]] NormSpec bare_norm(Index size) const {
    return {"", size, model.final_norm.epsilon};
  }
  /// The norm before a sublayer, if the family has those.
  [[nodiscard]] std::optional<NormSpec> input_norm(const BlockSpec& block,
                                                   const char* name = "input_layernorm") const;

  /// For each block, whether its entry in a list of types is `chosen` or, without that key, as
  /// `by_default` says. Any other entry must be `other`.
  [[nodiscard]] std::vector<bool> blocks_of_type(const char* key, const char* chosen,
                                                 const char* other,
                                                 const std::function<bool(Index)>& by_default);
  /// Whether each block's attention has a sliding window, and whether it has experts.
  [[nodiscard]] std::vector<bool> sliding_blocks(const std::function<bool(Index)>& by_default);
  [[nodiscard]] std::vector<bool> sparse_blocks(const std::function<bool(Index)>& by_default);

  /// Refuses to run the model if a key that its makers' code reads has another value than the one
  /// that transformers assumes.
  void assume(const char* key, bool value);
  void assume(const char* key, const char* value);

  /// `attention`, with this block's names.
  [[nodiscard]] AttentionOp attention_of(const BlockSpec& block,
                                         const char* module = "self_attn") const;
  /// The layers q, k and v of an op, of which the first may hold gates too.
  [[nodiscard]] std::vector<LinearSpec> inputs_of(const AttentionOp& op) const;
  [[nodiscard]] LinearSpec output_of(const AttentionOp& op) const;
  /// `further` are layers that come before q, k and v, and that `op` has rows of.
  void add_attention(BlockSpec& block, AttentionOp op, std::vector<LinearSpec> further = {},
                     const std::optional<ResidualOp>& own = {}) const;
  void add_attention(BlockSpec& block, const std::optional<ResidualOp>& own = {}) const {
    add_attention(block, attention_of(block), {}, own);
  }
  void add_mlp(BlockSpec& block, const char* norm_name = kMlpNorm,
               const std::optional<ResidualOp>& own = {}) const;
  MixtureSpec& add_mixture(BlockSpec& block, const MixtureShape& shape,
                           const char* norm_name = kMlpNorm) const;

  /// Whether a prediction layer is asked for, and the model has this one.
  [[nodiscard]] bool predicts_by(const PredictionNames& names) const;
  /// If so, appends a block that starts with its projection. Else it returns null.
  BlockSpec* add_prediction_block(const PredictionNames& names);
  /// DeepSeek's prediction layer is numbered as one more block.
  [[nodiscard]] PredictionNames one_more_block() const;

  static constexpr const char* kMlpNorm = "post_attention_layernorm";

 private:
  void add_shaped_mlp(BlockSpec& block, std::optional<NormSpec> norm, const std::string& prefix,
                      const MlpShape& shape, Index features, Op last) const;
  void check_mixture(const MixtureShape& shape) const;

  const Fields& config_;
  const TensorNames& tensors_;
  Variant variant_;
  std::string block_stem_;
  Index blocks_ = 0;
};

/// DeepSeek-V3's mixture, with what a family's config assumes where it is silent.
struct MixtureDefaults {
  Index width;
  Index experts;
  Index top_k;
  double scale;
  Index groups = 1;
  Index kept_groups = 1;
};
[[nodiscard]] MixtureShape read_deepseek_mixture(Decoder& decoder, const MixtureDefaults& defaults);

/// In a block of ERNIE, the tensor that is added to the router's scores.
constexpr const char* kErnieBias = "mlp.moe_statics.e_score_correction_bias";

[[nodiscard]] Activation read_activation(const Fields& config, const std::string& key,
                                         const std::string& fallback, Architecture& model);
/// 4096 tokens by default, and 0 for no limit.
[[nodiscard]] Index read_window(const Fields& config);

/// A number above 0, or 0 if the key is null.
[[nodiscard]] float read_cap(const Fields& config, const char* key, double fallback = 0);
/// gpt-oss's activation: (up + 1) * gate * sigmoid(alpha * gate), within a limit.
[[nodiscard]] Clamping read_offset_swiglu(const Fields& config);
/// A block's entry in `per_layer_config`, which may have only the `known` keys.
[[nodiscard]] Fields layer_settings(Decoder& decoder, Index block,
                                    std::initializer_list<std::string_view> known);
/// A list with a number for each block; empty if the key is absent or has none.
[[nodiscard]] std::vector<double> numbers_by_block(const Decoder& decoder, const char* key);
/// Throws unless the count that `key` gives divides another.
void check_divides(const Fields& config, const std::string& key, Index divisor, Index count,
                   const char* what);

/// The name to read of a setting that has two. As in transformers, the alias wins.
[[nodiscard]] std::string key_or_alias(const Fields& config, const char* key, const char* alias);

// These counts are held to the `limits`, which keep their products small.
[[nodiscard]] Index count_blocks(const Fields& config, const std::string& key,
                                 const TensorNames& tensors, std::optional<Index> fallback = {});
[[nodiscard]] Index count_heads(const Fields& config, const std::string& key,
                                std::optional<Index> fallback = {});
[[nodiscard]] Index count_head_features(const Fields& config, const std::string& key,
                                        Index fallback);
[[nodiscard]] Index count_shared_experts(const Fields& config, const std::string& key,
                                         Index fallback);

}  // namespace shardpress
