#include "text/json_array.h"

#include <fmt/core.h>

#include "base/error.h"
#include "base/limits.h"

namespace shardpress {

std::optional<char> ArrayReader::next_byte() {
  constexpr Index kPassageBytes = Index{64} << 10;
  if (passage_.empty()) passage_ = text_.next_passage(kPassageBytes).value_or("");
  if (passage_.empty()) return std::nullopt;
  const char byte = passage_.front();
  passage_.remove_prefix(1);
  if (byte == '\n') ++line_;
  return byte;
}

void ArrayReader::refuse(const std::string& cause) const {
  throw InputError(text_.path(), fmt::format("line {} {}", line_, cause),
                   "give one whole JSON array, or one object on each line");
}

std::optional<std::string> ArrayReader::next_element() {
  std::string element;
  bool in_string = false;
  bool is_escaped = false;
  while (const std::optional<char> byte = next_byte()) {
    if (element.empty() && (byte == ' ' || byte == '\t' || byte == '\n')) continue;
    if (is_closed_) refuse("goes on after the end of the JSON array");
    if (in_string) {
      in_string = is_escaped || byte != '"';
      is_escaped = !is_escaped && byte == '\\';
    } else if (byte == '"') {
      in_string = true;
    } else if (byte == '[' || byte == '{') {
      if (++depth_ == 1) continue;
    } else if (depth_ == 1 && (byte == ',' || byte == ']')) {
      is_closed_ = byte == ']';
      if (!element.empty()) return element;
      if (!is_closed_) refuse("has a comma with no element before it");
      continue;
    } else if (depth_ > 1 && (byte == ']' || byte == '}')) {
      --depth_;
    }
    if (element.empty()) element_line_ = line_;
    element += *byte;
    if (std::ssize(element) <= limits::kLineBytes) continue;
    refuse_excess(text_.path(), fmt::format("the element on line {}", element_line_),
                  limits::kLineBytes, "bytes", "split or remove rows this long");
  }
  if (!is_closed_) refuse("is the last, and the JSON array has not ended");
  return std::nullopt;
}

}  // namespace shardpress
