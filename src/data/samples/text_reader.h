#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/decoded_file.h"

namespace shardpress {

/// Reads a `DecodedFile` of any size from start to end. As Python's text mode does, it turns CR LF
/// and CR into LF. Invalid UTF-8 and NUL bytes throw an `InputError`.
///
/// A returned view lasts until the next call. None is returned at the end of the file.
class TextReader {
 public:
  explicit TextReader(const InputFile& file) : file_(file), decoded_(file) {}

  [[nodiscard]] const Path& path() const { return file_.path(); }

  /// The next line, with its line feed if it has one. Throws past `limits::kLineBytes`.
  [[nodiscard]] std::optional<std::string_view> next_line();

  /// The next `bytes` bytes and the rest of their last line, up to as much again.
  [[nodiscard]] std::optional<std::string_view> next_passage(Index bytes);

  /// The line, counted from 1, on which the last returned text began.
  [[nodiscard]] Index line() const { return line_; }

  /// Bytes of the longest line or passage returned so far.
  [[nodiscard]] Index longest() const { return longest_; }
  /// Whether the passage just returned was the last.
  [[nodiscard]] bool is_at_end() const { return has_read_all_ && unread().empty(); }

 private:
  [[nodiscard]] std::string_view unread() const { return std::string_view(buffer_).substr(taken_); }
  bool read_more();
  std::optional<std::string_view> take(std::size_t bytes);

  const InputFile& file_;
  DecodedFile decoded_;
  bool has_read_all_ = false;
  std::string buffer_;
  std::size_t taken_ = 0;
  bool after_carriage_return_ = false;
  Index longest_ = 0;
  Index line_ = 0;
  Index next_line_ = 1;
};

}  // namespace shardpress
