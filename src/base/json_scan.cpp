#include "base/json_scan.h"

#include <algorithm>
#include <array>

namespace shardpress {

bool is_json_comment(std::string_view token) {
  return token.starts_with('#') || token.starts_with("//") || token.starts_with("/*");
}

std::string_view first_json_token(std::string_view text) {
  if (text.starts_with("/*")) return text.substr(0, std::min(text.find("*/", 2), text.size()) + 2);
  if (is_json_comment(text)) return text.substr(0, text.find_first_of("\r\n"));
  JsonQuotes quotes;
  for (std::size_t at = 0; at < text.size(); ++at) {
    quotes.enclose(text[at]);
    if (!quotes.are_open()) return text.substr(0, at + 1);
  }
  return text;
}

// The library's SAX interface cannot do this: it keeps two copies of each string, and every line
// break since the last string or number, before it reports anything.
Index check_json_limits(std::string_view text, limits::JsonSize most, const std::string& where,
                        std::string_view subject, std::string_view remedy) {
  const auto check = [&](Index found, Index limit, std::string_view unit) {
    if (found > limit) refuse_excess(where, subject, limit, unit, remedy);
  };
  const auto is_control = [](unsigned char byte) { return byte < ' '; };
  check(std::ssize(text), most.bytes, "bytes");
  Index values = 1;
  Index depth = 0;
  Index line_breaks = 0;
  std::array<Index, limits::kJsonDepth + 1> keys_at_depth{};
  bool has_just_opened = false;
  // The parser, too, takes a NUL for the end.
  for (text = text.substr(0, text.find('\0')); !text.empty();) {
    const std::string_view token = first_json_token(text);
    text.remove_prefix(token.size());
    const char first = token.front();
    if (first == ' ' || is_control(first) || is_json_comment(token)) {
      line_breaks += std::ranges::count_if(token, is_control);
      check(line_breaks, limits::kJsonLineBreaks, "line breaks and tabs in a row");
      continue;
    }
    const bool closes = first == ']' || first == '}';
    if (first == ',' || (has_just_opened && !closes)) check(++values, most.values, "values");
    has_just_opened = first == '[' || first == '{';
    if (has_just_opened) {
      check(++depth, limits::kJsonDepth, "levels of nesting");
      keys_at_depth[depth] = 0;
    } else if (closes) {
      depth = std::max<Index>(depth - 1, 0);
    } else if (first == ':') {
      check(++keys_at_depth[depth], limits::kJsonKeys, "tensors or other keys in one object");
    } else if (first == '"' || ('0' <= first && first <= '9')) {
      line_breaks = 0;
    }
  }
  return keys_at_depth[1];
}

}  // namespace shardpress
