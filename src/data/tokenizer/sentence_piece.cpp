#include "data/tokenizer/sentence_piece.h"

#include <sentencepiece_processor.h>

#include "base/error.h"
#include "base/limits.h"
#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {
namespace {

constexpr std::string_view kSpaceMark = "\u2581";
// A private-use character, which joins no other. Put before a text, it takes the leading space.
constexpr const char* kLead = "\U0010FFFD";
constexpr const char* kRemedy =
    "copy it again, or use the model's tokenizer.json, or shardpress-ids";

// Whether the text ends in visible ASCII, an ideograph or its full stop, which no normalizer makes
// into a space.
bool ends_visibly(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[text.size() - 3]);
  return (text.back() > ' ' && text.back() <= '~') || (lead >= 0xE4 && lead <= 0xE9) ||
         text.ends_with("\u3002");
}

// The library takes about 200 bytes for a character, so long texts go in parts.
std::size_t part_size(std::string_view text, std::string_view cut_before) {
  for (std::size_t at = 4096; (at = text.find_first_of(cut_before, at)) != text.npos; ++at) {
    if (ends_visibly(text.substr(0, at))) return at;
  }
  return text.size();
}

}  // namespace

SentencePiece::SentencePiece(const Path& file)
    : file_(file), model_(std::make_shared<sentencepiece::SentencePieceProcessor>()) {
  if (InputFile(file).size() > limits::kSettings.bytes)
    refuse_tokenizer(file, "the file", limits::kSettings.bytes, "bytes");
  const std::string bytes = read_file(file);
  refuse_placeholder(bytes, file);
  if (!model_->LoadFromSerializedProto(bytes).ok())
    throw InputError(file, "is damaged, or is no SentencePiece model", kRemedy);
  lead_tokens_ = ids_of(kLead).size();
  // Without pieces for bytes, a line break could join an unknown character.
  cut_before_ = find("<0x0A>") ? " \n" : " ";
  for (int id = 0; id < size(); ++id) {
    std::string_view piece = model_->IdToPiece(id);
    while (piece.starts_with(kSpaceMark)) piece.remove_prefix(kSpaceMark.size());
    if (piece.find(kSpaceMark) != std::string_view::npos) cut_before_.clear();
    if (piece.find('\n', 1) != std::string_view::npos) std::erase(cut_before_, '\n');
  }
}

Index SentencePiece::size() const { return model_->GetPieceSize(); }

std::string SentencePiece::piece(TokenId id) const { return std::string(model_->IdToPiece(id)); }

float SentencePiece::score(TokenId id) const { return model_->GetScore(id); }

bool SentencePiece::is_control(TokenId id) const { return model_->IsControl(id); }

std::optional<TokenId> SentencePiece::find(std::string_view token) const {
  const int id = model_->PieceToId(std::string(token));
  return id >= 0 && id < size() && model_->IdToPiece(id) == token ? std::optional(id)
                                                                  : std::nullopt;
}

Sample SentencePiece::ids_of(const std::string& text) const {
  Sample ids;
  if (model_->Encode(text, &ids).ok()) return ids;
  throw InputError(file_, "is damaged, and cannot encode the text", kRemedy);
}

void SentencePiece::encode(std::string_view text, bool is_start, Sample& ids) const {
  for (; !text.empty(); is_start = false) {
    const std::string part(text.substr(0, part_size(text, cut_before_)));
    text.remove_prefix(part.size());
    const Sample own = ids_of(is_start ? part : kLead + part);
    const auto skipped = static_cast<Index>(is_start ? 0 : std::min(lead_tokens_, own.size()));
    ids.insert(ids.end(), own.begin() + skipped, own.end());
  }
}

}  // namespace shardpress
