#pragma once

// How checkpoints store a block's experts together, in a few tensors, and what those hold.

#include <map>
#include <string>
#include <vector>

#include "models/architecture.h"

namespace shardpress {

/// A tensor that holds one or two projections of every expert of a block, expert by expert. Its
/// *parts* are their weights, each [outputs, inputs], or their biases.
struct FusedTensor {
  std::string name;
  std::vector<Index> shape;
  /// The module under which the parts are named, such as "model.layers.7.mlp.experts".
  std::string module;
  Index experts = 0;
  /// Such as "gate_proj" and "up_proj".
  std::vector<std::string> projections;
  std::vector<Index> part_shape;
  /// Each expert is stored as [inputs, outputs].
  bool transposed = false;
  /// The outputs of its two projections alternate.
  bool interleaved = false;

  [[nodiscard]] bool holds_biases() const { return part_shape.size() == 1; }
  [[nodiscard]] Index part_rows() const { return part_shape.front(); }
  /// 1 for biases.
  [[nodiscard]] Index part_columns() const { return holds_biases() ? 1 : part_shape.back(); }
  [[nodiscard]] Index expert_elements() const {
    return std::ssize(projections) * part_rows() * part_columns();
  }
  /// The tensor names of the parts, by expert and then by projection.
  [[nodiscard]] std::vector<std::string> parts() const;

  friend bool operator==(const FusedTensor&, const FusedTensor&) = default;
};

/// The experts of one block, if they are stored fused or have to be.
struct FusedMixture {
  /// See `FusedTensor::module`.
  std::string module;
  /// Empty if the checkpoint holds the parts.
  std::vector<FusedTensor> stored;
  /// The tensors in which transformers loads these experts unquantized. As a rule, `stored`.
  std::vector<FusedTensor> loadable;
  /// From stored names, to those that the router's tensors have beside split experts.
  std::map<std::string, std::string> renames;
};

/// Whether `find_fused_mixtures` has to be told of a tensor.
[[nodiscard]] bool may_belong_to_mixture(std::string_view name, std::size_t dimensions);

/// Leaves out a mixture whose tensors do not fit a layout that is known for the model's type.
/// `floats` are the checkpoint's float tensors, as they decode.
[[nodiscard]] std::vector<FusedMixture> find_fused_mixtures(const Fields& config,
                                                            const ShapesByName& floats);

/// Whether a tensor seems to hold routed experts, in a layout that may or may not be known.
[[nodiscard]] bool looks_like_fused_experts(std::string_view name, const std::vector<Index>& shape);

}  // namespace shardpress
