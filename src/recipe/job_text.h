#pragma once

#include <string>

#include "base/json.h"

namespace shardpress {

/// A job file as people write it: YAML if it is named so, and otherwise JSON with comments of three
/// kinds, and commas left at the end of a list.
class JobText {
 public:
  /// Reads the file, or throws an `InputError` with this remedy.
  JobText(Path file, std::string remedy);

  /// The job. Throws `InputError` unless it is an object in which no key is repeated.
  [[nodiscard]] Json parse() const;
  /// The line of a value, counted from 1. Like `for_each_value`, it requires that `parse` has
  /// succeeded.
  [[nodiscard]] Index line_of(const JsonPath& path) const;
  void for_each_value(const ValueVisitor& visit) const;

 private:
  void refuse_bare_stage(const Json& job) const;

  Path file_;
  std::string remedy_;
  bool is_yaml_;
  /// The file as YAML or plain JSON, with every value on its original line.
  std::string text_;
};

}  // namespace shardpress
