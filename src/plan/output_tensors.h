#pragma once

// Which tensors an output has. These functions read only a plan's method and storage.

#include <map>
#include <set>

#include "plan/plan.h"

namespace shardpress {

using PlannedTensors = std::map<std::string, PlannedTensor>;

/// The mixtures, such as "model.layers.7.mlp.experts", whose experts each have matrices of their
/// own in the output. The others are fused into 3-D tensors, which quantized experts never are.
[[nodiscard]] std::set<std::string> split_mixtures(const StoredModel& model, const Plan& plan);

[[nodiscard]] PlannedTensors plan_tensors(const StoredModel& model, const Plan& plan);
/// A layer's weight, if the ranks compute it and it is stored as floats.
[[nodiscard]] PlannedTensor plan_dense_weight(const StoredModel& model, const LinearSpec& linear);

/// Sets of tensors: first those outside the blocks, then those of each block.
[[nodiscard]] std::vector<std::vector<PlannedTensor>> split_by_block(PlannedTensors tensors,
                                                                     const Inventory& model);

}  // namespace shardpress
