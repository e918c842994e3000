#pragma once

#include <string>
#include <vector>

#include "base/log.h"
#include "checkpoint/checkpoint.h"

namespace shardpress {

/// The folder inside an output that describes the run.
constexpr const char* kRunFolder = "shardpress";

/// What a model's folder holds besides its config and index, as sorted relative paths.
struct SideFiles {
  /// Tokenizer, templates, code, licence and anything unknown: copied byte for byte.
  std::vector<std::string> carried;
  Index carried_bytes = 0;
  /// Those of them that only stand for a file that was never downloaded.
  std::vector<std::string> placeholders;
  /// Other weights, which would contradict the compressed ones, and folders that are not the
  /// model's.
  std::vector<std::string> left_behind;
};

/// Throws `InputError` if a file to be carried cannot be read.
[[nodiscard]] SideFiles find_side_files(const Checkpoint& source);

void log_side_files(const SideFiles& files, Log& log);

FileRecord copy_side_file(const Path& from, const Path& to);

}  // namespace shardpress
