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
  /// Throws `InputError` if it cannot be read.
  JobText(Path file, std::string remedy);

  /// Throws `InputError` unless it is an object, and at a key that stands twice.
  [[nodiscard]] Json parse() const;
  /// Counts from 1. Requires that `parse` has succeeded.
  [[nodiscard]] Index line_of(const JsonPath& path) const;

 private:
  Path file_;
  std::string remedy_;
  /// Plain JSON, with everything on the line that it was on.
  std::string text_;
};

}  // namespace shardpress
