#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/range.h"

struct pcre2_real_code_8;

namespace shardpress {

/// A Perl-style regular expression over UTF-8, with Unicode character classes.
class Regex {
 public:
  /// Throws an `InputError` that names `where` if the pattern is malformed.
  Regex(const std::string& pattern, const std::string& where);

  /// The bytes of the first match at or after `from`. `text` must be valid UTF-8.
  [[nodiscard]] std::optional<Range> find(std::string_view text, Index from = 0) const;
  /// The text with its first match replaced. In `replacement`, "${1}" stands for the first group.
  [[nodiscard]] std::string replace(std::string_view text, const std::string& replacement) const;

 private:
  std::string where_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

/// A regular expression that matches this text literally, in PCRE2 and in Python.
[[nodiscard]] std::string escape_regex(std::string_view text);

}  // namespace shardpress
