#pragma once

// Which files beside a model's weights a loader or a licence needs.

#include <set>
#include <string>

#include "tensors/checkpoint.h"

namespace shardpress {

/// The paths in the model's folder that loaders and licences know by name, and all that
/// those files and the config call for in turn. Throws `InputError` if one cannot be read.
[[nodiscard]] std::set<std::string> find_needed_files(const Checkpoint& source);

/// Matches as a shell does one part of a path, so a wildcard matches no leading dot.
[[nodiscard]] bool matches_pattern(const std::string& pattern, const std::string& name);

/// Whether this relative path names something inside its folder.
[[nodiscard]] bool stays_in_folder(const Path& relative);

}  // namespace shardpress
