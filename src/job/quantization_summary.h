#pragma once

#include "checkpoint/output_config.h"
#include "job/output_tensors.h"

namespace shardpress {

/// What the config must say of the tensors; nothing for a dense output.
[[nodiscard]] std::optional<QuantizationSummary> summarize_quantization(
    const StoredModel& model, const Plan& plan, const PlannedTensors& tensors);

}  // namespace shardpress
