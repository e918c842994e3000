#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/range.h"

namespace shardpress {

struct ConvertRequest {
  std::string input;
  std::string output;
  std::string format;
  std::optional<std::string> dtype;
  /// Each is OLD=NEW. They apply in order.
  std::vector<std::string> renames;
  /// Modules that a sparse format leaves as they are.
  std::vector<std::string> ignore;
  /// If given, it masks these and no others.
  std::optional<std::set<std::string>> modules;
  /// Each is KEY=VALUE, of a job's `format_options`.
  std::vector<std::string> options;
  Index max_shard_bytes = 5'000'000'000;
  bool overwrite = false;
  /// Shell patterns of further side files.
  std::vector<std::string> copy;
};

/// The formats that can be written, as a list for people.
[[nodiscard]] std::string conversion_formats();
/// Throws an `InputError` that names `where` and lists those, unless `format` is one.
void check_conversion_format(const std::string& format, const std::string& where);

}  // namespace shardpress
