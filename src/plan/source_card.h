#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tensors/side_files.h"

namespace shardpress {

/// The model card that the source comes with.
struct SourceCard {
  /// The mapping at its top: each key, with its lines of YAML.
  std::vector<std::pair<std::string, std::string>> metadata;
  std::vector<std::string> tags;
  /// The Markdown below that.
  std::string text;
};

/// Empty if there is none. Metadata that is malformed stays in the text, with a warning.
[[nodiscard]] SourceCard read_source_card(const Path& folder, const SideFiles& files, Log& log);

}  // namespace shardpress
