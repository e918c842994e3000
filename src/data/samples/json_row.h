#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "data/samples/samples.h"
#include "data/samples/text_reader.h"

namespace shardpress {

struct RowIds {
  /// The row's token ids, without those that its `attention_mask` hides.
  Sample ids;
  bool had_mask = false;
};

/// A chat, or a prompt and its answer. Its JSON goes to the helper as it was written.
struct RowChat {};

/// What one row holds: text, token ids or a chat.
using JsonRow = std::variant<std::string, RowIds, RowChat>;

/// Parses a row, which must be an object unless it `is_element` of an array. There it may also be a
/// string, or a list of ids or of messages. Throws an `InputError` that names the row by its
/// `place`.
[[nodiscard]] JsonRow parse_row(std::string_view text, const std::string& place,
                                const SampleRequest& request, bool is_element = false);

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
