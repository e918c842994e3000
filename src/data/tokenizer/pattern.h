#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/regex.h"
#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

/// Compiles an expression written for Oniguruma, the engine of the `tokenizers` library. Syntax
/// that PCRE2 would read in another way is translated, or refused as unsupported by `owner`.
[[nodiscard]] Regex compile_oniguruma(std::string_view pattern, const TokenizerSetting& owner);
/// Compiles an expression written for Rust's fancy-regex, the engine of tiktoken, in the same way.
[[nodiscard]] Regex compile_fancy_regex(std::string_view pattern, const TokenizerSetting& owner);

/// What a stage looks for: a fixed string or a regular expression.
class TextPattern {
 public:
  explicit TextPattern(std::string literal) : literal_(std::move(literal)) {}
  explicit TextPattern(Regex regex) : regex_(std::move(regex)) {}
  /// Reads `{"String": ...}` or `{"Regex": ...}`.
  explicit TextPattern(const TokenizerSetting& setting);

  /// Visits the matches, which may be empty, and the gaps between them, in order.
  void scan(std::string_view text, const std::function<void(Range, bool is_match)>& visit) const;

 private:
  [[nodiscard]] std::optional<Range> find(std::string_view text, Index from) const;

  std::string literal_;
  std::optional<Regex> regex_;
};

}  // namespace shardpress
