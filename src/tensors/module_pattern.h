#pragma once

#include <optional>
#include <string>

#include "base/regex.h"

namespace shardpress {

/// An entry of `ignore` or `targets`, as compressed-tensors reads it: a module's whole path, "re:"
/// and an expression anchored at the start only, or the class name "Linear" or "Embedding".
class ModulePattern {
 public:
  /// Throws an `InputError` that names `where` if the expression is malformed.
  ModulePattern(std::string text, const std::string& where);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] bool matches(const std::string& linear_module) const;

  /// Of two patterns that match, whether this one decides: paths, then expressions in alphabetical
  /// order, then the class.
  [[nodiscard]] bool outranks(const ModulePattern& other) const;

 private:
  std::string text_;
  std::optional<Regex> expression_;
};

}  // namespace shardpress
