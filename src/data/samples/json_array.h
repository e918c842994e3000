#pragma once

#include "data/samples/text_reader.h"

namespace shardpress {

/// Cuts a file that is one JSON array into its elements, without holding all of it. Parsing them is
/// left to the caller.
class ArrayReader {
 public:
  /// Requires a text whose first character other than white space is '['.
  explicit ArrayReader(TextReader& text) : text_(text) {}

  /// The text of the next element, if any. Throws `InputError`, also past `limits::kLineBytes`.
  [[nodiscard]] std::optional<std::string> next_element();
  /// The line, counted from 1, on which the last returned element began.
  [[nodiscard]] Index line() const { return element_line_; }

 private:
  std::optional<char> next_byte();
  [[noreturn]] void refuse(const std::string& cause) const;

  TextReader& text_;
  std::string_view passage_;
  Index depth_ = 0;
  bool is_closed_ = false;
  Index line_ = 1;
  Index element_line_ = 1;
};

}  // namespace shardpress
