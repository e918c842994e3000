#pragma once

// A block as a short program: sites of linear layers, each followed by one op.

#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/op_settings.h"
#include "base/range.h"

namespace shardpress {

struct TensorShape {
  std::string name;
  std::vector<Index> shape;
};

/// A linear layer, as `rows` outputs by `columns` inputs.
struct LinearSpec {
  std::string module;
  Index rows;
  Index columns;
  bool has_bias = false;
  /// Whether it is stored as [columns, rows], like GPT-2's Conv1D.
  bool transposed = false;

  [[nodiscard]] std::string weight() const { return module + ".weight"; }
  [[nodiscard]] std::string bias() const { return module + ".bias"; }
  [[nodiscard]] std::vector<Index> stored_shape() const {
    return transposed ? std::vector{columns, rows} : std::vector{rows, columns};
  }
};

struct NormSpec {
  std::string module;
  Index size;
  float epsilon;
  /// Whether it is a LayerNorm, which subtracts the mean and has a bias, and not an RMSNorm.
  bool centered = false;
  /// Added to each stored weight to give its gain, as in Gemma's 1 + w.
  float gain_offset = 0;
};

/// Rotary position embedding.
struct Rope {
  /// Radians per position, for each pair of rotated dimensions.
  std::vector<float> frequencies;
  /// Multiplies sines and cosines.
  float amplitude = 1;
  /// The NoPE dimensions at the start of each head, which are not rotated.
  Index offset = 0;
  /// Whether neighbouring dimensions are paired, and not the two halves.
  bool interleaved = false;

  friend bool operator==(const Rope&, const Rope&) = default;
};

/// Numbers a store of activations that sites pass on. A family may use numbers beyond these two.
using ValueId = int;
/// The residual stream, or an expert's own tokens.
constexpr ValueId kResidual = 0;
/// What attention and activation functions write.
constexpr ValueId kInner = 1;

/// Causal attention, with GQA if there are fewer KV heads than query heads. The site's layers are
/// q, k and v, or one layer that holds all three.
struct AttentionOp {
  std::string module;
  Index heads = 0;
  Index kv_heads = 0;
  /// The dimensions of a query or key head, and of a value head.
  Index head_size = 0;
  Index value_size = head_size;
  float score_scale = 1;
  /// How many tokens a query sees; 0 for no limit.
  Index window = 0;
  std::optional<Rope> rope;
  /// Applied to each query head and each key head, before RoPE.
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  /// MLA: the queries wait in `kInner`, and the site's one layer gives each head its NoPE key and
  /// then its value. The RoPE key, which all heads share, follows the latent in the site's input.
  bool is_latent = false;
};

/// An MLP's activation function. It is gated, as in SwiGLU, if the site has a gate and an up layer,
/// or one layer that holds the gate's rows and then up's.
struct ActivationOp {
  Activation function;
  /// The features that it writes.
  Index width;
};

/// Writes each layer's output to a value of its own.
struct StoreOp {
  std::vector<ValueId> values;
};

/// Adds the output of the site's one layer to the residual stream, after a norm and a multiplier.
struct ResidualOp {
  std::optional<NormSpec> norm;
  float scale = 1;
};

/// What follows a site's layers, up to the next site. runtime/ops/ has a file for each.
using Op = std::variant<AttentionOp, ActivationOp, StoreOp, ResidualOp>;

/// The rows of an earlier layer that a site's input is proportional to.
struct Producer {
  /// The number of the site whose last layer has those rows.
  std::size_t site;
  /// That layer's rows are this many equal runs, and the input comes from the end of each.
  Index runs = 1;
  /// With GQA, `readers` neighbouring heads of `head_size` inputs all come from the same rows.
  Index head_size = 1;
  Index readers = 1;
};

/// Linear layers that read one input, and so share its statistics and its Hessian.
struct Site {
  ValueId input = kResidual;
  /// Applied to the input's first features, which are all that the layers read.
  std::optional<NormSpec> norm;
  std::vector<LinearSpec> linears;
  Op then;
  /// Where smoothing may fold its factors, if the site has no norm to take them.
  std::optional<Producer> producer;

  [[nodiscard]] Index columns() const { return linears.front().columns; }
  /// Whether its layer's GEMM adds straight into the residual stream.
  [[nodiscard]] bool adds_in_place() const {
    const auto* add = std::get_if<ResidualOp>(&then);
    return add != nullptr && !add->norm && add->scale == 1;
  }
};

struct BlockSpec;

/// Routed experts, whose outputs are added to the residual stream after all the block's sites.
struct MixtureSpec {
  /// The router reads the residual stream before the site of this number. Any sites from there on
  /// are the shared experts.
  std::size_t position;
  /// Applied to what the router and the experts read.
  NormSpec norm;
  /// The name of the router's [experts, hidden] tensor.
  std::string router;
  /// Added to the router's scores for the top-k choice alone.
  std::optional<TensorShape> bias;
  RouterRule rule;
  /// The routed experts, which all have one shape.
  std::vector<BlockSpec> experts;
};

struct BlockSpec {
  /// What the names of all the block's tensors start with.
  std::string prefix;
  /// An expert is a block that one rank runs alone, and whose output replaces its input.
  bool is_expert = false;
  std::vector<Site> sites;
  std::optional<MixtureSpec> mixture;

  /// The prefix without its dot.
  [[nodiscard]] std::string name() const { return prefix.substr(0, prefix.size() - 1); }
  [[nodiscard]] std::span<const BlockSpec> experts() const;
  /// Null if the block has no attention.
  [[nodiscard]] const AttentionOp* attention() const;
  /// The norms of its sites, ops and router, each once.
  [[nodiscard]] std::vector<const NormSpec*> norms() const;
  /// The most inputs that one of its own layers has.
  [[nodiscard]] Index widest_input() const;
};

}  // namespace shardpress
