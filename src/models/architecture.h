#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/fields.h"
#include "base/op_settings.h"

namespace shardpress {

/// A linear layer, as `rows` outputs by `columns` inputs.
struct LinearSpec {
  std::string module;
  Index rows;
  Index columns;
  bool has_bias = false;
  /// Stored as [columns, rows], like GPT-2's Conv1D.
  bool transposed = false;

  [[nodiscard]] std::string weight() const { return module + ".weight"; }
  [[nodiscard]] std::string bias() const { return module + ".bias"; }
  [[nodiscard]] std::vector<Index> stored_shape() const {
    return transposed ? std::vector{columns, rows} : std::vector{rows, columns};
  }
};

/// A place in a block where linear layers read their input, and so share their statistics. A block
/// need not have all.
enum Site : std::uint8_t {
  /// Query, key and value, or one layer holding all three. In latent attention, the queries or
  /// their latent, and the cache's latent.
  kAttentionInput,
  kQueryLatent,
  /// Gives each head the part of its key that does not turn, and then its value.
  kCacheLatent,
  kAttentionOutput,
  /// Gate and up, or one layer holding both, or one layer if the MLP has no gate. Beside a mixture,
  /// the MLP is the shared experts.
  kMlpInput,
  kMlpOutput,
};
constexpr std::array kSites{kAttentionInput,  kQueryLatent, kCacheLatent,
                            kAttentionOutput, kMlpInput,    kMlpOutput};
constexpr std::span kAttentionSites = std::span(kSites).first<4>();
constexpr std::span kMlpSites = std::span(kSites).last<2>();

template <class T>
using PerSite = std::array<T, kSites.size()>;

struct NormSpec {
  std::string module;
  Index size;
  /// A layer norm, which subtracts the mean and has a bias, rather than an RMS norm.
  bool centered = false;
  /// If not the model's.
  std::optional<float> epsilon;
};

struct TensorShape {
  std::string name;
  std::vector<Index> shape;
};

struct BlockSpec;

struct MixtureSpec {
  /// [experts, hidden]
  std::string router;
  /// See `ChooseExperts`.
  std::optional<TensorShape> bias;
  RouterRule rule;
  /// All of one shape.
  std::vector<BlockSpec> experts;
};

/// A block, or an expert: a block of just an MLP, whose output replaces its input.
struct BlockSpec {
  /// What the names of all the block's tensors start with.
  std::string prefix;
  std::string attention_module;
  PerSite<std::vector<LinearSpec>> linears;
  /// Applied to a site's input, and to its output before that is added to the residual.
  PerSite<std::optional<NormSpec>> norms_before;
  PerSite<std::optional<NormSpec>> norms_after;
  /// Applied to each head, before the rotary embedding.
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  /// How many tokens a query sees; 0 for no limit.
  Index window = 0;
  float score_scale = 1;
  /// Reads what the MLP reads, and adds to the residual after it.
  std::optional<MixtureSpec> mixture;

  [[nodiscard]] bool has(Site site) const { return !linears[site].empty(); }
  [[nodiscard]] bool is_expert() const { return !has(kAttentionInput); }
  /// Those that it has, in the order of the data.
  [[nodiscard]] std::vector<Site> sites(std::span<const Site> among = kSites) const;
  /// Whether one layer holds the gate's rows and then up's.
  [[nodiscard]] bool has_fused_gate() const;
  /// Whether the output of the site's layer is added to the residual just as it is.
  [[nodiscard]] bool adds_to_residual(Site site) const {
    return !is_expert() && !norms_after[site] && (site == kAttentionOutput || site == kMlpOutput);
  }
  [[nodiscard]] std::span<const BlockSpec> experts() const;
  /// The prefix without its dot.
  [[nodiscard]] std::string name() const { return prefix.substr(0, prefix.size() - 1); }
};

struct Rope {
  /// Radians per position, for each pair of the features that turn.
  std::vector<float> frequencies;
  /// Multiplies sines and cosines.
  float amplitude = 1;
  /// See `ApplyRope`.
  Index offset = 0;
  bool interleaved = false;
};

/// All that the one forward pass, and the choice of what to compress, need to know of a model.
struct Architecture {
  std::string family;
  Index hidden = 0;
  Index heads = 0;
  Index kv_heads = 0;
  /// Of queries and keys.
  Index head_size = 0;
  Index value_size = 0;
  Index vocabulary = 0;
  Index context = 0;
  float norm_epsilon = 0;
  Activation activation = Activation::kSilu;
  std::optional<Rope> rope;

  // Tensor names. With tied embeddings, `embedding` and `head` may be one tensor.
  std::string embedding;
  std::optional<std::string> position_embedding;
  std::string head;

  std::vector<BlockSpec> blocks;
  NormSpec final_norm;

  /// Set if the config asks for arithmetic that the forward pass lacks. Jobs without data still
  /// work.
  std::optional<InputError> cannot_run;

  /// Each block, and after it its experts.
  [[nodiscard]] std::vector<const BlockSpec*> blocks_and_experts() const;
  /// The first block's that has one; else null. All have the same shape.
  [[nodiscard]] const MixtureSpec* mixture() const;
  [[nodiscard]] bool has_latent_attention() const { return blocks.front().has(kCacheLatent); }
  /// Their linear layers, in the order of the data.
  [[nodiscard]] std::vector<const LinearSpec*> linears() const;
  /// Every other tensor that the forward pass reads.
  [[nodiscard]] std::vector<TensorShape> other_tensors() const;
};

/// What a description may ask about a checkpoint's tensors.
struct TensorNames {
  std::function<bool(const std::string&)> contains;
  Index count;
};

/// Whether the model's layers are listed by their names, like those of a model with no description.
/// Its description then matters only to a job that runs it.
[[nodiscard]] bool is_listed_by_names(const Fields& config);

/// Why there is no description for the model of a config.json, if there is none.
[[nodiscard]] std::optional<InputError> why_undescribed(const Fields& config);

/// Throws `InputError`.
[[nodiscard]] Architecture describe_architecture(const Fields& config, const TensorNames& tensors);

}  // namespace shardpress
