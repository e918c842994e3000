#pragma once

// Which tensors an output has. These functions read only a plan's method and storage.

#include <map>

#include "plan/plan.h"

namespace shardpress {

using PlannedTensors = std::map<std::string, PlannedTensor>;

/// How an output stores the routed experts of one block.
struct PlannedMixture {
  /// What its layers are named under, such as "model.layers.7.mlp.experts".
  std::string module;
  /// The tensors that hold all the experts. Empty if each expert has matrices of its own.
  std::vector<FusedTensor> fused;
  /// Whether any of its layers is stored quantized. They are then never fused.
  bool is_quantized = false;
};

/// An entry for each mixture that the model's inventory has.
[[nodiscard]] std::vector<PlannedMixture> plan_mixtures(const StoredModel& model, const Plan& plan);

[[nodiscard]] PlannedTensors plan_tensors(const StoredModel& model, const Plan& plan);
/// A layer's weight, if the ranks compute it and it is stored as floats.
[[nodiscard]] PlannedTensor plan_dense_weight(const StoredModel& model, const LinearSpec& linear);

/// Sets of tensors: first those outside the blocks, then those of each block.
[[nodiscard]] std::vector<std::vector<PlannedTensor>> split_by_block(PlannedTensors tensors,
                                                                     const Inventory& model);

}  // namespace shardpress
