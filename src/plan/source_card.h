#pragma once

#include <string>

#include "tensors/side_files.h"

namespace shardpress {

/// The model card that the source comes with.
struct SourceCard {
  /// As JSON, the mapping at its top.
  std::string metadata = "{}";
  /// The Markdown below that.
  std::string text;
};

/// Empty if there is none. Metadata that is malformed stays in the text, with a warning.
[[nodiscard]] SourceCard read_source_card(const Path& folder, const SideFiles& files, Log& log);

}  // namespace shardpress
