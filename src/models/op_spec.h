// What a block does besides its linear layers. runtime/ops/ runs each kind.
#pragma once

#include <variant>

#include "base/op_settings.h"
#include "models/attention_spec.h"

namespace shardpress {

/// A short causal convolution of each feature, followed by an activation function.
struct ConvolutionSpec {
  /// [features, 1, taps]
  TensorShape weight;
  std::optional<TensorShape> bias;
  /// The first of its features that an input has.
  Index first = 0;
  Index dilation = 1;

  [[nodiscard]] Index taps() const { return weight.shape.back(); }
};

/// A layer whose heads each keep a state that decays: the gated delta rule, or Mamba-2. There the
/// queries, keys and values are called C, B and x.
struct ScanOp {
  struct Convolved {
    RowSource rows;
    ConvolutionSpec convolution;
  };

  Index heads = 0;
  Index key_heads = 0;
  Convolved queries;
  Convolved keys;
  Convolved values;
  Activation activation = Activation::kSilu;
  /// One for each head, or for each channel of each head's keys.
  RowSource decays;
  TensorShape decay_bias;
  TensorShape log_rates;
  DecayRule decay_rule;
  /// The delta rule's logits of how strongly each token writes. Mamba writes by its step.
  RowSource strengths;
  /// Mamba's D: how much of its values each head passes straight on.
  std::optional<TensorShape> skips;
  /// Each head's output is normalized, if there is a norm, and then multiplied by f(gates).
  std::optional<NormSpec> norm;
  RowSource gates;
  Activation gate_function = Activation::kSilu;
  ValueId output = kInner;

  [[nodiscard]] bool is_delta_rule() const { return strengths.exists(); }
  [[nodiscard]] Index key_size() const { return keys.rows.count / key_heads; }
  [[nodiscard]] Index value_size() const { return values.rows.count / heads; }
};

/// An MLP's activation function. It is gated, as in SwiGLU, if the op has a gate and an up layer,
/// or one layer that holds the gate's rows and then up's.
struct ActivationOp {
  Activation function;
  /// The features that it writes.
  Index width;
  Clamping clamping;
  /// A value that takes the place of up.
  std::optional<ValueId> multiplier;
};

/// Stands where all of a site's layers are stored.
struct StoreOp {};

/// Adds the output of the site's one layer to a value, after a norm and multipliers.
struct ResidualOp {
  std::optional<NormSpec> norm;
  float scale = 1;
  ValueId into = kResidual;
  /// Whether it takes the place of what the value held.
  bool replaces = false;
  /// A value of one row, whose sigmoid is a multiplier.
  std::optional<ValueId> gate;
  /// A tensor of one number, which is a multiplier.
  std::optional<TensorShape> factor;

  /// Whether it only adds a constant multiple.
  [[nodiscard]] bool is_linear() const { return !norm && !replaces && !gate && !factor; }
};

/// Adds n-gram embeddings to each stream, as far as their keys agree with it. The site's layers
/// give the keys of all streams, and the values.
struct NgramGateOp {
  Index streams;
  NormSpec key_norm;
  NormSpec query_norm;
  NormSpec convolution_norm;
  ConvolutionSpec convolution;
};

/// What follows a site's layers.
using Op = std::variant<AttentionOp, ActivationOp, StoreOp, ResidualOp, ScanOp, NgramGateOp>;

/// Treats a value of the residual stream's shape as `ResidualOp` treats a layer's output.
struct AddOp {
  ValueId from;
  ResidualOp how;
};

/// Mixes the streams into `kResidual`, by weights that it computes from them. Before a sublayer it
/// also writes `kStreamWeights`, and clears `kSublayerSum`.
struct ReadStreamsOp {
  /// Manifold-constrained hyper-connections: one projection gives all weights.
  struct Sinkhorn {
    TensorShape projection;
    TensorShape bias;
    TensorShape scales;
    float epsilon;
    Index steps;
  };
  /// A weight for each feature of the normalized streams, through a bottleneck.
  struct LowRank {
    TensorShape down;
    TensorShape up;
    std::optional<TensorShape> writing;
  };

  Index streams;
  NormSpec norm;
  std::variant<Sinkhorn, LowRank> mixer;
};

/// Adds `kSublayerSum` to the streams, by `kStreamWeights`.
struct WriteStreamsOp {
  Index streams;
};

/// Gemma's per-layer embedding: the mean, at unit variance, of a block's columns of a table and
/// its rows of a projection of `kTokenEmbedding`.
struct PerLayerInputOp {
  TensorShape table;
  TensorShape projection;
  NormSpec norm;
  Index layer;
  ValueId into;
};

/// Looks up the hashes of the n-grams that end at each token, a run of features for each head.
struct NgramLookUpOp {
  /// One table, cut across its rows.
  std::vector<TensorShape> shards;
  /// Integers: one for each place in an n-gram, and then two for each head.
  TensorShape multipliers;
  TensorShape sizes;
  TensorShape offsets;
  /// No n-gram reaches back past this token.
  Index separator;
  ValueId into;
};

/// What a layer that predicts a further token reads: the next token's embedding and then the
/// residual stream, each through its norm.
struct PredictionInputOp {
  NormSpec embedding_norm;
  NormSpec hidden_norm;
  ValueId into;
  /// With several streams, they go one above the other to a value of their own. The norm takes
  /// each alone, or all at once if it is that large.
  Index streams = 0;
  ValueId streams_into = into;
};

/// An op that has no layers.
using ValueOp = std::variant<AddOp, ReadStreamsOp, WriteStreamsOp, PerLayerInputOp, NgramLookUpOp,
                             PredictionInputOp>;

/// What ops use besides their layers.
struct OpParts {
  std::vector<const NormSpec*> norms;
  /// Small tensors, which every rank holds whole.
  std::vector<TensorShape> constants;
  /// Tensors of which an op reads what it needs as it runs.
  std::vector<TensorShape> tables;
  std::vector<TensorShape> integers;
  std::vector<Rope> ropes;

  /// Leaves out a norm that has no weight, or that is there already.
  void add(const NormSpec& norm);
  void add(const Op& op);
  void add(const ValueOp& op);
};

}  // namespace shardpress
