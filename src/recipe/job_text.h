#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace shardpress {

/// The keys, and the positions in lists, that lead to a value.
using JsonPath = std::vector<std::string>;

/// A job file as people write it: JSON with comments of three kinds, and commas left at the end of
/// a list.
class JobText {
 public:
  /// Reads the file, or throws an `InputError` with this remedy.
  JobText(Path file, std::string remedy);

  /// The job. Throws `InputError` unless it is a JSON object in which no key is repeated.
  [[nodiscard]] Json parse() const;
  /// The line of a value, counted from 1. Requires that `parse` has succeeded.
  [[nodiscard]] Index line_of(const JsonPath& path) const;

 private:
  Path file_;
  std::string remedy_;
  /// The file as plain JSON, with every value on its original line.
  std::string text_;
};

}  // namespace shardpress
