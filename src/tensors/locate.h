#pragma once

#include <optional>
#include <string>

#include "base/file.h"

namespace shardpress {

struct ModelLocation {
  Path folder;
  /// Set if the user named one file of weights, or their index.
  std::optional<Path> file;
};

/// Finds a model given as a folder, a file, or a hub name in the local Hugging Face cache. Never
/// downloads; the `InputError` gives the command that does.
[[nodiscard]] ModelLocation locate_model(const std::string& model);

/// The hub's name for the model in `folder`, if that is a snapshot in its cache; else empty.
[[nodiscard]] std::string hub_name_of(const Path& folder);

}  // namespace shardpress
