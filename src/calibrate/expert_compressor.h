#pragma once

#include <optional>
#include <vector>
#include "calibrate/site_calibration.h"
#include "runtime/mixture.h"

namespace shardpress {

/// The ways in which samples pass through a block's mixture. Without samples there are none.
struct ExpertFlows {
  /// What the experts are calibrated on.
  std::optional<Flow> observed;
  /// For correction: the same tokens, as the dense model has them.
  std::optional<Flow> ideal;
  /// Others, which pass before an expert is compressed, and after.
  std::optional<Flow> before;
  std::optional<Flow> after;
  /// See `BlockSink::before_experts`.
  std::vector<Flow> further;
};

/// Collective. Compresses a block's experts, each on one rank, and gives all ranks the outcomes.
/// `routing` has the counts of their tokens.
[[nodiscard]] std::vector<LayerOutcome> compress_experts(const CompressContext& context,
                                                         const BlockSpec& block,
                                                         const Routing& routing,
                                                         const ExpertFlows& flows,
                                                         const Calibration& calibration,
                                                         MemoryPools& pools, const BlockSink& sink);

/// Whether the tokens of any of a block's experts matter.
[[nodiscard]] bool calibrates_experts(const Method& method, const BlockSpec& block);

}  // namespace shardpress
