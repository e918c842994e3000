#include <algorithm>
#include <array>

#include "base/unicode.h"
#include "data/tokenizer/pattern.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/split_patterns.h"

namespace shardpress {
namespace {

/// What a split does with its matches.
struct Behavior {
  std::string_view name;
  /// Whether two neighbours stay in one piece, given which of them are matches.
  bool (*joins)(bool left, bool right);
  bool keeps_matches = true;
};

constexpr Behavior kIsolated{"Isolated", [](bool, bool) { return false; }};
constexpr Behavior kContiguous{"Contiguous", [](bool left, bool right) { return left == right; }};
constexpr Behavior kMergedWithNext{"MergedWithNext",
                                   [](bool left, bool right) { return left && !right; }};
constexpr std::array kBehaviors{
    kIsolated,
    kContiguous,
    kMergedWithNext,
    Behavior{"MergedWithPrevious", [](bool left, bool right) { return !left && right; }},
    Behavior{"Removed", kIsolated.joins, false},
};

struct Split {
  TextPattern pattern;
  Behavior behavior = kIsolated;
  bool invert = false;

  void operator()(Piece piece, const PieceSink& sink) const {
    Range pending;
    bool last_is_match = false;
    const auto flush = [&] {
      if (!pending.empty() && (behavior.keeps_matches || !last_is_match)) sink(piece.part(pending));
    };
    pattern.scan(piece.text, [&](Range bytes, bool found) {
      const bool is_match = found != invert;
      if (!behavior.joins(last_is_match, is_match)) {
        flush();
        pending.begin = bytes.begin;
      }
      pending.end = bytes.end;
      last_is_match = is_match;
    });
    flush();
  }
};

Stage read_split(const TokenizerSetting& setting) {
  const std::string name = setting.at("behavior").text();
  const auto* behavior = std::ranges::find(kBehaviors, name, &Behavior::name);
  if (behavior == kBehaviors.end()) setting.unsupported("the behavior " + name);
  return Split{TextPattern(setting.at("pattern")), *behavior, setting.flag("invert", false)};
}

Stage read_digits(const TokenizerSetting& setting) {
  return Split{TextPattern(compile_oniguruma(R"(\p{N})", setting)),
               setting.flag("individual_digits", false) ? kIsolated : kContiguous};
}

Stage read_byte_level(const TokenizerSetting& setting) {
  std::optional<Split> split;
  if (setting.flag("use_regex", true)) {
    split = Split{TextPattern(compile_oniguruma(kGpt2Words, setting))};
  }
  return [split, alphabet = byte_alphabet(), adds_space = setting.flag("add_prefix_space", true)](
             Piece piece, const PieceSink& sink) {
    std::string spaced;
    if (adds_space && !piece.text.starts_with(' ')) {
      piece.text = spaced.append(" ").append(piece.text);
    }
    std::string spelled;
    const auto spell = [&](Piece word) {
      spelled.clear();
      for (const unsigned char byte : word.text) spelled += alphabet[byte];
      sink({spelled, word.is_first});
    };
    if (split) {
      (*split)(piece, std::cref(spell));
    } else {
      spell(piece);
    }
  };
}

Stage read_metaspace(const TokenizerSetting& setting) {
  const std::string mark = setting.at("replacement").text();
  if (mark.empty() || first_character(mark).bytes != mark) {
    setting.at("replacement").damaged("is not one character");
  }
  // Files older than `prepend_scheme` have only the flag.
  const std::string scheme =
      setting.text("prepend_scheme", setting.flag("add_prefix_space", true) ? "always" : "never");
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    setting.unsupported("the prepend_scheme " + scheme);
  }
  std::optional<Split> split;
  if (setting.flag("split", true)) split = Split{TextPattern(mark), kMergedWithNext};
  return [mark, scheme, split](Piece piece, const PieceSink& sink) {
    std::string marked;
    for (const char& byte : piece.text) marked += byte == ' ' ? mark : std::string_view(&byte, 1);
    const bool prepends = scheme == "always" || (scheme == "first" && piece.is_first);
    if (prepends && !marked.starts_with(mark)) marked.insert(0, mark);
    piece.text = marked;
    if (split) {
      (*split)(piece, sink);
    } else {
      sink(piece);
    }
  };
}

constexpr std::array kPreTokenizers{
    StageKind{"ByteLevel", read_byte_level},
    StageKind{"Digits", read_digits},
    StageKind{"Metaspace", read_metaspace},
    StageKind{"Split", read_split},
};

}  // namespace

// A printable Latin-1 character stands for its own byte. The other bytes count up from U+0100.
std::array<std::string, 256> byte_alphabet() {
  std::array<std::string, 256> alphabet;
  char32_t substitute = 0x100;
  for (char32_t byte = 0; byte < alphabet.size(); ++byte) {
    const bool printable = (U'!' <= byte && byte <= U'~') || (0xA1 <= byte && byte != 0xAD);
    alphabet[byte] = to_utf8(printable ? byte : substitute++);
  }
  return alphabet;
}

std::vector<Stage> read_pre_tokenizers(const std::optional<TokenizerSetting>& setting) {
  return read_stages(members_of(setting, "pretokenizers"), kPreTokenizers);
}

}  // namespace shardpress
