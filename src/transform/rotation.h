#pragma once

#include <cstdint>

#include "checkpoint/stored_model.h"

namespace shardpress {

/// Folds the norms' gains into the layers that read them, and rotates the residual stream and each
/// value head, as in QuaRot (Ashkboos et al., 2024). The result computes the same logits, and has a
/// head of its own. Reads no weights. See `find_turns` for what it requires and refuses.
[[nodiscard]] Transformed rotate_model(const StoredModel& model, std::uint64_t seed);

}  // namespace shardpress
