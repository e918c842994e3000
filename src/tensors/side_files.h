#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/log.h"
#include "tensors/checkpoint.h"

namespace shardpress {

/// The folder inside an output that describes the run.
constexpr const char* kRunFolder = "shardpress";
/// The model card, which the user may edit or remove without harm to the output.
constexpr const char* kCardName = "README.md";

/// What a model's folder holds besides its config and index, as sorted relative paths.
struct SideFiles {
  /// What a loader or a licence needs, and what the user asks for.
  std::vector<std::string> carried;
  Index carried_bytes = 0;
  /// The files not copied. A folder of which nothing is carried has one entry, with a final slash.
  std::vector<std::string> left_behind;
};

struct SideFileChoice {
  /// Shell patterns of more files to carry, relative to the model's folder.
  std::vector<std::string> patterns;
  /// The file or flag that gave the patterns, for errors.
  std::string where;
  /// The job's own files, which are carried only if a pattern spells their name out.
  std::vector<Path> inputs;
};

/// Throws `InputError` if a file to be carried cannot be read or is only a large-file placeholder,
/// and at a pattern that adds nothing.
[[nodiscard]] SideFiles find_side_files(const Checkpoint& source, const SideFileChoice& choice);

/// The names as a list for a message, cut short if there are very many.
[[nodiscard]] std::string list_names(const std::vector<std::string>& names);
void log_side_files(const SideFiles& files, Log& log);

/// The copy has no wider permissions than its source, and the same bytes except for
/// `without_origin_paths` in a file of settings.
FileRecord copy_side_file(const Path& from, const Path& to);
[[nodiscard]] bool is_copy_of(const Path& from, const FileRecord& copy);

/// The paths in the model's folder that loaders and licences know by name, and all that
/// those files and the config call for in turn. Throws `InputError` if one cannot be read.
[[nodiscard]] std::set<std::string> find_needed_files(const Checkpoint& source);

/// Matches as a shell does one part of a path, so a wildcard matches no leading dot.
[[nodiscard]] bool matches_pattern(const std::string& pattern, const std::string& name);

/// Whether this relative path names something inside its folder.
[[nodiscard]] bool stays_in_folder(const Path& relative);

}  // namespace shardpress
