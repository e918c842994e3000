#pragma once

#include <optional>
#include <string>
#include <vector>
#include "base/fields.h"
#include "checkpoint/logical_checkpoint.h"

namespace shardpress {

struct ServedLayer {
  std::string module;
  Index rows;
  Index columns;
  std::optional<QuantizedLayout> layout;
};

/// The tensor-parallel degrees that split the heads, the MLP widths and the scales' groups and
/// blocks evenly, going by the usual names of layers. Absent if the config gives no count of heads.
[[nodiscard]] std::optional<std::vector<Index>> serving_degrees(
    const Fields& config, const std::vector<ServedLayer>& layers);
[[nodiscard]] std::optional<std::vector<Index>> serving_degrees(const LogicalCheckpoint& source);

}  // namespace shardpress
