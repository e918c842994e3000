#include "base/json_scan.h"

#include <algorithm>
#include <array>

#include "base/json_tokens.h"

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
    while (!text_.empty()) {
      const std::string_view token = first_json_token(text_);
      text_.remove_prefix(token.size());
      if (is_json_comment(token) || is_control(token.front())) {
        add_line_breaks(std::ranges::count_if(token, is_control));
      } else if (token != " ") {
        count(token.front());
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
    } else if (byte == '"' || ('0' <= byte && byte <= '9')) {
      line_breaks_ = 0;
    }
  }

  std::string_view text_;
  limits::JsonSize most_;
  const JsonOrigin& origin_;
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
