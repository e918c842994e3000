#include "data/samples/json_array.h"

#include <fmt/core.h>

#include "base/error.h"
#include "base/json_scan.h"
#include "base/limits.h"

namespace shardpress {
namespace {

bool is_among(char byte, std::string_view bytes) {
  return bytes.find(byte) != std::string_view::npos;
}

bool is_blank_before(const std::string& element, char byte) {
  return element.empty() && is_among(byte, " \t\n");
}

void check_length(const std::string& element, const Path& file, Index line) {
  if (std::ssize(element) <= limits::kLineBytes) return;
  refuse_excess(file, fmt::format("the element on line {}", line), limits::kLineBytes, "bytes",
                "split or remove rows this long");
}

}  // namespace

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
  JsonQuotes quotes;
  while (const std::optional<char> byte = next_byte()) {
    if (is_blank_before(element, *byte)) continue;
    if (is_closed_) refuse("goes on after the end of the JSON array");
    const char mark = quotes.enclose(*byte) ? '"' : *byte;
    if (is_among(mark, "[{") && ++depth_ == 1) continue;
    if (depth_ == 1 && is_among(mark, ",]")) {
      is_closed_ = byte == ']';
      if (!element.empty()) return element;
      if (is_closed_) continue;
      refuse("has a comma with no element before it");
    }
    if (depth_ > 1 && is_among(mark, "]}")) --depth_;
    if (element.empty()) element_line_ = line_;
    element += *byte;
    check_length(element, text_.path(), element_line_);
  }
  if (!is_closed_) refuse("is the last, and the JSON array has not ended");
  return std::nullopt;
}

}  // namespace shardpress
