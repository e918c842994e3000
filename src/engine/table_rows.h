#pragma once

#include <string_view>
#include <vector>

namespace shardpress {

/// The lines of loaders.jsonl, which scripts/sweep.sh writes.
[[nodiscard]] std::vector<std::string_view> table_rows();

}  // namespace shardpress
