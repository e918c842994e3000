#include "data/tokenizer/pattern.h"

#include "base/unicode.h"
#include "data/tokenizer/oniguruma.h"

namespace shardpress {

TextPattern::TextPattern(const TokenizerSetting& setting) {
  if (const auto regex = setting.find("Regex")) {
    regex_ = compile_oniguruma(regex->text(), setting);
  } else {
    literal_ = setting.at("String").text();
  }
}

std::optional<Range> TextPattern::find(std::string_view text, Index from) const {
  if (regex_) return regex_->find(text, from);
  const std::size_t found = text.find(literal_, from);
  if (found == std::string_view::npos) return std::nullopt;
  return Range{0, std::ssize(literal_)}.shifted(static_cast<Index>(found));
}

void TextPattern::scan(std::string_view text, const std::function<void(Range, bool)>& visit) const {
  const Index size = std::ssize(text);
  Index visited = 0;
  bool has_matched = false;
  for (auto match = find(text, 0); match;) {
    Index from = match->end;
    // An empty match that touches the last one does not count; the search moves on instead.
    if (has_matched && match->end == visited) {
      if (from == size) break;
      from += std::ssize(first_character(text.substr(from)).bytes);
    } else {
      if (visited < match->begin) visit({visited, match->begin}, false);
      visit(*match, true);
      visited = match->end;
      has_matched = true;
    }
    match = find(text, from);
  }
  if (visited < size) visit({visited, size}, false);
}

}  // namespace shardpress
