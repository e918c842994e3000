#include <array>

#include "base/unicode.h"
#include "data/tokenizer/pattern.h"
#include "data/tokenizer/pipeline.h"

namespace shardpress {
namespace {

Stage read_normal_form(const TokenizerSetting& setting) {
  const std::string type = setting.at("type").text();
  const NormalForm form{.composed = type.ends_with('C'), .compatibility = type.starts_with("NFK")};
  return [form](Piece piece, const PieceSink& sink) {
    sink({to_normal_form(piece.text, form), piece.is_first});
  };
}

Stage read_lowercase(const TokenizerSetting& /*setting*/) {
  return
      [](Piece piece, const PieceSink& sink) { sink({to_lower_case(piece.text), piece.is_first}); };
}

Stage read_prepend(const TokenizerSetting& setting) {
  return [prefix = setting.at("prepend").text()](Piece piece, const PieceSink& sink) {
    sink({std::string(prefix).append(piece.text), piece.is_first});
  };
}

Stage read_replace(const TokenizerSetting& setting) {
  return [pattern = TextPattern(setting.at("pattern")), content = setting.at("content").text(),
          file = setting.file()](Piece piece, const PieceSink& sink) {
    std::string result;
    bool is_first = piece.is_first;
    pattern.scan(piece.text, [&](Range bytes, bool is_match) {
      const std::string_view text = piece.part(bytes).text;
      // A replacement takes the place of its match's last character.
      if (is_match && result.empty() && !text.empty() &&
          (content.empty() || last_character(text).bytes != text)) {
        is_first = false;
      }
      result += is_match ? content : text;
      check_growth(std::ssize(piece.text), std::ssize(result), file);
    });
    sink({result, is_first});
  };
}

Stage read_strip(const TokenizerSetting& setting) {
  return [left = setting.flag("strip_left", true), right = setting.flag("strip_right", true)](
             Piece piece, const PieceSink& sink) {
    const std::string_view text = left ? without_leading_space(piece.text) : piece.text;
    sink({right ? without_trailing_space(text) : text,
          piece.is_first && text.size() == piece.text.size()});
  };
}

constexpr std::array kNormalizers{
    StageKind{"NFC", read_normal_form},     StageKind{"NFD", read_normal_form},
    StageKind{"NFKC", read_normal_form},    StageKind{"NFKD", read_normal_form},
    StageKind{"Lowercase", read_lowercase}, StageKind{"Prepend", read_prepend},
    StageKind{"Replace", read_replace},     StageKind{"Strip", read_strip},
};

}  // namespace

std::vector<Stage> read_normalizers(const std::optional<TokenizerSetting>& setting) {
  return read_stages(members_of(setting, "normalizers"), kNormalizers);
}

}  // namespace shardpress
