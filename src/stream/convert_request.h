#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/output_format.h"

namespace shardpress {

struct ConvertRequest {
  std::string input;
  std::string output;
  std::string format;
  std::optional<std::string> dtype;
  /// Replacements in tensors' names, as OLD=NEW. They apply in order.
  std::vector<std::string> renames;
  /// Modules that a sparse format leaves as they are.
  std::vector<std::string> ignore;
  /// If given, the only modules that a sparse format masks.
  std::optional<std::set<std::string>> modules;
  /// Keys of a job's `format_options`, as KEY=VALUE.
  std::vector<std::string> options;
  Index max_shard_bytes = 5'000'000'000;
  bool overwrite = false;
  /// Shell patterns of further side files.
  std::vector<std::string> copy;
};

}  // namespace shardpress
