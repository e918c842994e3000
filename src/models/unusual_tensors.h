#pragma once

// Tells a model of another design from a damaged one, where neither fits its family's description.

#include "models/architecture.h"
#include "models/fused_experts.h"

namespace shardpress {

/// Why a model cannot be run that has matrices of its own in place of some that `usual` calls for,
/// as a draft model or a bare backbone does. Nothing if its `tensors` fit, or if it only lacks
/// some.
[[nodiscard]] std::optional<InputError> why_unusual(const Fields& config, const Architecture& usual,
                                                    const ShapesByName& tensors);

}  // namespace shardpress
