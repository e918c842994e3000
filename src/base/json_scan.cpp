#include "base/json_scan.h"

#include <algorithm>
#include <array>

namespace shardpress {
namespace {

bool is_control(char byte) { return static_cast<unsigned char>(byte) < ' '; }

class Scanner {
 public:
  Scanner(std::string_view text, limits::JsonSize most, const JsonOrigin& origin)
      : text_(text), most_(most), origin_(origin) {}

  JsonCounts scan() {
    check(std::ssize(text_), most_.bytes, "bytes");
    // The parser, too, takes a NUL for the end.
    text_ = text_.substr(0, text_.find('\0'));
    while (at_ < text_.size()) {
      const char byte = text_[at_++];
      if (byte == '/') {
        skip_comment();
      } else if (is_control(byte)) {
        add_line_breaks(1);
      } else if (byte != ' ') {
        count(byte);
      }
    }
    counts_.keys = keys_[1];
    return counts_;
  }

 private:
  void check(Index found, Index limit, std::string_view unit) const {
    if (found > limit) refuse_excess(origin_.where, origin_.subject, limit, unit, origin_.remedy);
  }

  void add_value() { check(++counts_.values, most_.values, "values"); }

  void add_line_breaks(Index count) {
    check(line_breaks_ += count, limits::kJsonLineBreaks, "line breaks and tabs in a row");
  }

  void count(char byte) {
    const bool closes = byte == ']' || byte == '}';
    if (byte == ',' || (has_just_opened_ && !closes)) add_value();
    has_just_opened_ = byte == '[' || byte == '{';
    if (has_just_opened_) {
      check(++depth_, limits::kJsonDepth, "levels of nesting");
      counts_.depth = std::max(counts_.depth, depth_);
      keys_[depth_] = 0;
    } else if (closes) {
      depth_ = std::max<Index>(depth_ - 1, 0);
    } else if (byte == ':') {
      check(++keys_[depth_], limits::kJsonKeys, "tensors or other keys in one object");
    } else if (byte == '"') {
      skip_string();
      line_breaks_ = 0;
    } else if ('0' <= byte && byte <= '9') {
      line_breaks_ = 0;
    }
  }

  void skip_string() {
    for (bool is_escaped = true; is_escaped;) {
      const std::size_t quote = text_.find('"', at_);
      if (quote == std::string_view::npos) {
        at_ = text_.size();
        return;
      }
      const std::size_t backslashes = quote - 1 - text_.find_last_not_of('\\', quote - 1);
      is_escaped = backslashes % 2 == 1;
      at_ = quote + 1;
    }
  }

  void skip_comment() {
    const std::string_view rest = text_.substr(at_);
    std::size_t length = 0;
    if (rest.starts_with('/')) {
      const auto ends_line = [](char byte) { return byte == '\n' || byte == '\r'; };
      length = std::ranges::find_if(rest, ends_line) - rest.begin();
    } else if (rest.starts_with('*')) {
      length = std::min(rest.find("*/", 1), rest.size()) + 2;
    }
    add_line_breaks(std::ranges::count_if(rest.substr(0, length), is_control));
    at_ += length;
  }

  std::string_view text_;
  limits::JsonSize most_;
  const JsonOrigin& origin_;
  std::size_t at_ = 0;
  JsonCounts counts_;
  Index depth_ = 0;
  /// Of the object that is open at each depth.
  std::array<Index, limits::kJsonDepth + 1> keys_{};
  Index line_breaks_ = 0;
  bool has_just_opened_ = false;
};

}  // namespace

JsonCounts scan_json(std::string_view text, limits::JsonSize most, const JsonOrigin& origin) {
  return Scanner(text, most, origin).scan();
}

}  // namespace shardpress
