#pragma once

#include <optional>
#include <string>
#include <vector>
#include "base/fields.h"
#include "checkpoint/logical_checkpoint.h"
#include "models/architecture.h"

namespace shardpress {

struct ServedLayer {
  std::string module;
  Index rows;
  Index columns;
  std::optional<QuantizedLayout> layout;
};

/// Counts each expert in a fused tensor as one.
[[nodiscard]] Index count_tensors(const LogicalCheckpoint& source);

/// The blocks of a model of so many tensors, with any names; absent if the config has no
/// description, or one that it departs from.
[[nodiscard]] std::optional<Architecture> describe_for_serving(const Fields& config, Index tensors);

/// The tensor-parallel degrees that split the heads, the MLP widths and the scales' groups and
/// blocks evenly, going by the usual names of layers and by each block's description. Absent if the
/// config gives no count of heads.
[[nodiscard]] std::optional<std::vector<Index>> serving_degrees(
    const Fields& config, const std::vector<ServedLayer>& layers, Index tensors);
[[nodiscard]] std::optional<std::vector<Index>> serving_degrees(const LogicalCheckpoint& source);

}  // namespace shardpress
