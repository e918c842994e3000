#pragma once

// Where strings and comments end, for what must look at JSON text before it is parsed.

#include <algorithm>
#include <string_view>

namespace shardpress {

/// Follows text that comes a byte at a time.
class JsonQuotes {
 public:
  /// Takes the next byte, and says whether it is part of a string.
  bool enclose(char byte) {
    if (!is_open_) return is_open_ = byte == '"';
    is_open_ = is_escaped_ || byte != '"';
    is_escaped_ = !is_escaped_ && byte == '\\';
    return true;
  }

  [[nodiscard]] bool are_open() const { return is_open_; }

 private:
  bool is_open_ = false;
  bool is_escaped_ = false;
};

[[nodiscard]] inline bool is_json_comment(std::string_view token) {
  return token.starts_with('#') || token.starts_with("//") || token.starts_with("/*");
}

/// A string, a comment, or else one byte. One that never ends takes all of the text.
[[nodiscard]] inline std::string_view first_json_token(std::string_view text) {
  if (text.starts_with("/*")) return text.substr(0, std::min(text.find("*/", 2), text.size()) + 2);
  if (is_json_comment(text)) return text.substr(0, text.find_first_of("\r\n"));
  JsonQuotes quotes;
  for (std::size_t at = 0; at < text.size(); ++at) {
    quotes.enclose(text[at]);
    if (!quotes.are_open()) return text.substr(0, at + 1);
  }
  return text;
}

}  // namespace shardpress
