#include "data/tokenizer/pattern.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <span>

#include "base/error.h"
#include "base/unicode.h"
#include "data/tokenizer/split_patterns.h"

namespace shardpress {
namespace {

// The White_Space property and its complement. PCRE2's own \s also takes in U+180E.
constexpr std::string_view kSpaces = R"(\t-\r \x{85}\p{Z})";
constexpr std::string_view kNonSpaces =
    R"(\x00-\x08\x0E-\x1F\x21-\x{84}\x{86}-\x{9F}\x{A1}-\x{167F}\x{1681}-\x{1FFF}\x{200B}-\x{2027})"
    R"(\x{202A}-\x{202E}\x{2030}-\x{205E}\x{2060}-\x{2FFF}\x{3001}-\x{10FFFF})";

constexpr std::string_view kSharedEscapes = "dDfnrtAzZ";
constexpr std::array kSharedGroups{"(?:", "(?=", "(?!", "(?<=", "(?<!", "(?>", "(?i:", "(?-i:"};

// What fancy-regex reads unlike Oniguruma: anchors, word boundaries, and operators on classes.
constexpr std::array kRustAnchors{"^", "$", "\\Z", "\\<", "\\>"};
constexpr std::array kRustClassOperators{"--", "~~"};

enum class RegexDialect { kOniguruma, kFancyRegex };

class Translator {
 public:
  Translator(std::string_view pattern, RegexDialect dialect, const TokenizerSetting& owner)
      : pattern_(pattern), rest_(pattern), dialect_(dialect), owner_(owner) {}

  std::string translate() {
    // In Oniguruma, ^ and $ always match at the ends of lines.
    std::string result = "(?m)";
    while (!rest_.empty()) {
      if (dialect_ == RegexDialect::kFancyRegex) refuse_rust_syntax();
      if (rest_[0] == '\\') {
        result += escape();
      } else {
        result += in_class_ ? class_member() : outside_class();
      }
    }
    return result;
  }

 private:
  [[noreturn]] void refuse(std::string_view syntax) const {
    owner_.unsupported(fmt::format("`{}` in the regular expression `{}`", syntax, pattern_));
  }

  void refuse_rust_syntax() const {
    using List = std::span<const char* const>;
    for (const char* syntax : in_class_ ? List(kRustClassOperators) : List(kRustAnchors)) {
      if (rest_.starts_with(syntax)) refuse(syntax);
    }
  }

  std::string_view take(std::size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string escape() {
    if (rest_.starts_with("\\p{") || rest_.starts_with("\\P{")) return property();
    if (rest_.starts_with("\\x{"))
      return std::string(take(std::min(rest_.find('}'), rest_.size()) + 1));
    const std::string_view escaped = take(2);
    const char letter = escaped.back();
    if (letter == 's') return in_class_ ? std::string(kSpaces) : fmt::format("[{}]", kSpaces);
    if (letter == 'S') return in_class_ ? std::string(kNonSpaces) : fmt::format("[^{}]", kSpaces);
    if (letter == 'u') return fmt::format("\\x{{{}}}", take(4));
    // Above 7F, Oniguruma means a byte and PCRE2 a character.
    const bool is_ascii_code = letter == 'x' && !rest_.empty() && rest_[0] <= '7';
    if (std::isalnum(static_cast<unsigned char>(letter)) != 0 && !is_ascii_code &&
        kSharedEscapes.find(letter) == std::string_view::npos) {
      refuse(escaped);
    }
    return std::string(escaped);
  }

  std::string property() {
    const std::string_view opening = take(3);
    const std::string_view name = take(rest_.find('}'));
    take(1);
    // Without the prefix, PCRE2 widens a script to the characters that it shares with others.
    const bool is_category = name.size() <= 2;
    return fmt::format("{}{}{}}}", opening, is_category ? "" : "sc:", name);
  }

  std::string_view class_member() {
    // Nested classes and intersections; PCRE2 would take both literally.
    if (rest_[0] == '[') refuse("[...[");
    if (rest_.starts_with("&&")) refuse("&&");
    in_class_ = rest_[0] != ']';
    return take(1);
  }

  std::string_view outside_class() {
    if (rest_[0] == '[') {
      in_class_ = true;
      const std::size_t opening = rest_.starts_with("[^") ? 2 : 1;
      return take(rest_.substr(opening).starts_with(']') ? opening + 1 : opening);
    }
    if (rest_.starts_with("(?") && std::ranges::none_of(kSharedGroups, [&](const char* group) {
          return rest_.starts_with(group);
        })) {
      refuse(rest_.substr(0, 4));
    }
    // After a counted repeat, + and ? repeat once more in Oniguruma; in PCRE2 they alter it.
    if (rest_.starts_with("}+") || rest_.starts_with("}?") || rest_.starts_with("{,")) {
      refuse(rest_.substr(0, 2));
    }
    return take(1);
  }

  std::string_view pattern_;
  std::string_view rest_;
  RegexDialect dialect_;
  const TokenizerSetting& owner_;
  bool in_class_ = false;
};

Regex compile_dialect(std::string_view pattern, RegexDialect dialect,
                      const TokenizerSetting& owner) {
  const std::string translated = Translator(pattern, dialect, owner).translate();
  try {
    return {translated, owner.file()};
  } catch (const InputError&) {
    owner.unsupported(fmt::format("the regular expression `{}`", pattern));
  }
}

}  // namespace

Regex compile_oniguruma(std::string_view pattern, const TokenizerSetting& owner) {
  return compile_dialect(pattern, RegexDialect::kOniguruma, owner);
}

Regex compile_fancy_regex(std::string_view pattern, const TokenizerSetting& owner) {
  return compile_dialect(pattern, RegexDialect::kFancyRegex, owner);
}

TextPattern::TextPattern(const TokenizerSetting& setting) {
  if (const auto regex = setting.find("Regex")) {
    const bool is_kimis = regex->text() == kimi_pattern(false);
    regex_ = compile_oniguruma(is_kimis ? kimi_pattern(true) : regex->text(), setting);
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
