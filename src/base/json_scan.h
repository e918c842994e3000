#pragma once

// What must look at JSON text before the library parses it. Nothing here checks the syntax.

#include <string>
#include <string_view>

#include "base/limits.h"

namespace shardpress {

/// Tracks where the strings are in JSON text that comes a byte at a time.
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

[[nodiscard]] bool is_json_comment(std::string_view token);

/// The string or comment that starts the text, or else its first byte. A string or comment that
/// never ends takes all of the text.
[[nodiscard]] std::string_view first_json_token(std::string_view text);

/// Throws the error of `refuse_excess` if JSON text is past a limit, before any memory goes into
/// parsing it. Returns how many keys the outermost object has, counting repeated ones.
Index check_json_limits(std::string_view text, limits::JsonSize most, const std::string& where,
                        std::string_view subject, std::string_view remedy);

}  // namespace shardpress
