#pragma once

// Which tensors an output has. These read only a plan's method and format.

#include <map>

#include "job/plan.h"

namespace shardpress {

using PlannedTensors = std::map<std::string, PlannedTensor>;

[[nodiscard]] PlannedTensors plan_tensors(const StoredModel& model, const Plan& plan);
/// A layer's weight, if the ranks compute it and it is stored as floats.
[[nodiscard]] PlannedTensor plan_dense_weight(const StoredModel& model, const LinearSpec& linear);

/// First what lies outside the blocks, then each block.
[[nodiscard]] std::vector<std::vector<PlannedTensor>> split_by_block(PlannedTensors tensors,
                                                                     const Inventory& model);

}  // namespace shardpress
