#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/fields.h"
#include "models/block_spec.h"

namespace shardpress {

/// All that the forward pass, and the choice of what to compress, need to know of a model.
struct Architecture {
  std::string family;
  Index hidden = 0;
  Index vocabulary = 0;
  Index context = 0;

  // Tensor names. With tied embeddings, `embedding` and `head` may be one tensor.
  std::string embedding;
  std::optional<std::string> position_embedding;
  std::string head;
  /// Set if the config ties the two, to the names that each would have by itself.
  struct Untied {
    std::string embedding;
    std::string head;
  };
  std::optional<Untied> tied;
  /// Multiplies each token's embedding.
  float embedding_scale = 1;
  float logit_scale = 1;
  /// Logits become cap * tanh(logit / cap), unless this is 0.
  float logit_cap = 0;
  /// Whether the model goes astray on text that lacks the start token.
  bool needs_start_token = false;

  std::vector<BlockSpec> blocks;
  NormSpec final_norm;
  bool has_final_norm = true;

  /// Set if the config asks for arithmetic that the forward pass lacks. Jobs without data still
  /// work.
  std::optional<InputError> cannot_run;

  /// Makes the final norm and the head a block of one site, which comes after this many others.
  void add_head_block(Index position);

  /// Each block, and after it its experts.
  [[nodiscard]] std::vector<const BlockSpec*> blocks_and_experts() const;
  /// The first mixture of experts, or null. All of a model's mixtures have one shape.
  [[nodiscard]] const MixtureSpec* mixture() const;
  /// The first attention op, or null. Engines split the model by its heads.
  [[nodiscard]] const AttentionOp* attention() const;
  /// The linear layers of the blocks and experts, in the order in which they run.
  [[nodiscard]] std::vector<const LinearSpec*> linears() const;
  /// Every float tensor that the forward pass reads, besides those layers' weights.
  [[nodiscard]] std::vector<TensorShape> other_tensors() const;
  [[nodiscard]] std::vector<TensorShape> integer_tensors() const;
  /// Whether a block needs nothing of earlier ones but what a snapshot holds.
  [[nodiscard]] bool can_start_at(Index block) const;
};

using ShapesByName = std::map<std::string, std::vector<Index>>;

/// What a description may ask about a checkpoint's tensors.
struct TensorNames {
  std::function<bool(const std::string&)> contains;
  Index count;
  /// Every tensor, if the language model may have to be searched for.
  const ShapesByName* shapes = nullptr;
  /// Whether to describe the first layer that predicts a further token, as further blocks.
  bool with_prediction_layer = false;
  /// The config around the language model's, if there is one.
  const Fields* wrapper = nullptr;
};

/// The key under which a config has a language model's; empty if it has none.
[[nodiscard]] std::string nesting_key(const Fields& config);

/// The config of the language model, which a multimodal model nests.
[[nodiscard]] Fields text_config(const Fields& config);

/// Whether the model's layers are listed by their names, like those of a model with no description.
/// Its description then matters only to a job that runs it.
[[nodiscard]] bool is_listed_by_names(const Fields& config);

/// False for a reward model, a classifier or a bare backbone. Calibration stops short of any head,
/// so those are described as if theirs were the embedding.
[[nodiscard]] bool predicts_tokens(const Fields& config);

/// Why there is no description for the model of a config.json, if there is none.
[[nodiscard]] std::optional<InputError> why_undescribed(const Fields& config);

/// Why the model is not the causal decoder that its family stands for, if it is not.
[[nodiscard]] std::optional<InputError> why_unusual_decoder(const Fields& config);

/// Throws `InputError`.
[[nodiscard]] Architecture describe_architecture(const Fields& config, const TensorNames& tensors);

/// Records in `cannot_run` that the forward pass cannot honour a setting.
void mark_unsupported(const Fields& config, const std::string& key, const std::string& problem,
                      Architecture& model);

}  // namespace shardpress
