// A block as a short program: sites of linear layers, each followed by one op.
#pragma once

#include <map>
#include <span>

#include "models/op_spec.h"

namespace shardpress {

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
  /// The layers whose outputs go to values, by their numbers. The others are the op's.
  std::map<std::size_t, ValueId> stored;
  std::vector<ValueOp> after;
  /// A block-diagonal layer has this many runs of rows, and each reads its own run of the input.
  Index groups = 1;
  /// If set, the whole layer reads each run in turn, and adds to the stream of that number.
  bool is_for_each_stream = false;

  [[nodiscard]] Index columns() const { return linears.front().columns; }
  /// Appends a layer whose output goes to a value, and returns its rows there.
  RowSource store(LinearSpec linear, ValueId value) {
    stored[linears.size()] = value;
    return RowSource::of_value(value, linears.emplace_back(std::move(linear)).rows);
  }
  /// Its op, if that only adds a constant multiple of the layer's output to a value; else null.
  [[nodiscard]] const ResidualOp* linear_addition() const {
    const auto* add = std::get_if<ResidualOp>(&then);
    return add != nullptr && add->is_linear() ? add : nullptr;
  }
  /// Whether its layer's GEMM adds straight into that value.
  [[nodiscard]] bool adds_in_place() const {
    return linear_addition() != nullptr && linear_addition()->scale == 1;
  }
};

struct BlockSpec;

/// Routed experts, whose outputs are added to a value once the shared experts have run.
struct MixtureSpec {
  /// The router reads the residual stream before the site of this number.
  std::size_t position;
  /// Applied to what the experts read, and the router unless that has `router_norm`.
  std::optional<NormSpec> norm;
  /// The name of the router's [experts, hidden] tensor.
  std::string router;
  /// Added to the router's scores for the top-k choice alone.
  std::optional<TensorShape> bias;
  RouterRule rule;
  /// The routed experts, which all have one shape.
  std::vector<BlockSpec> experts;

  std::optional<NormSpec> router_norm;
  float logit_scale = 1;
  std::optional<TensorShape> logit_bias;
  /// Multiplies each expert's routing weight.
  std::optional<TensorShape> expert_scales;
  /// Integers, [vocabulary, top_k]: each token's experts, in place of those with the best scores.
  std::optional<TensorShape> hash_table;
  /// Whether a routing weight multiplies an expert's input, and not its output.
  bool weighs_input = false;
  /// Whether a site stores what the experts read, in `kExpertInput`.
  bool is_latent = false;
  /// If this is `kRouted`, it starts from zero.
  ValueId into = kResidual;
  /// If anything in the block comes after the experts: the first such site, and the ops before it.
  std::optional<std::size_t> end;
  std::vector<ValueOp> after;

  /// The features that an expert reads and writes.
  [[nodiscard]] Index features() const;
};

struct BlockSpec {
  /// What the names of all the block's tensors start with.
  std::string prefix;
  /// An expert is a block that one rank runs alone, and whose output replaces its input.
  bool is_expert = false;
  std::vector<Site> sites;
  std::optional<MixtureSpec> mixture;
  /// What runs before the first site.
  std::vector<ValueOp> opening;
  /// The output head is a block if it is calibrated. Samples are observed there, and never run.
  bool is_head = false;

  /// Appends an op to the block's program.
  void append(ValueOp op);
  /// Makes all that is appended from here on come after the routed experts.
  void await_experts();

  /// The prefix without its dot.
  [[nodiscard]] std::string name() const { return prefix.substr(0, prefix.size() - 1); }
  [[nodiscard]] std::span<const BlockSpec> experts() const;
  /// The number of sites that run before the routed experts, which is all if there are none.
  [[nodiscard]] std::size_t early_sites() const {
    return mixture ? mixture->end.value_or(sites.size()) : sites.size();
  }
  [[nodiscard]] bool has_late_sites() const { return early_sites() < sites.size(); }
  /// Null if the block has no attention.
  [[nodiscard]] const AttentionOp* attention() const;
  /// The ops of `opening`, of the sites' `after` and of the mixture's.
  [[nodiscard]] std::vector<const ValueOp*> value_ops() const;
  /// Those of its sites, ops and router.
  [[nodiscard]] OpParts parts() const;
  /// The most inputs that one of its own layers has.
  [[nodiscard]] Index widest_input() const;
};

}  // namespace shardpress
