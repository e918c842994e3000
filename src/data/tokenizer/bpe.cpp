#include "data/tokenizer/bpe.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"

namespace shardpress {
namespace {

void refuse_unsupported(const TokenizerSetting& model) {
  // Old files leave the type out; only BPE has merges.
  const std::string type =
      model.text("type", model.find("merges") ? "BPE" : "Unigram or WordPiece");
  if (type != "BPE") model.unsupported("the type " + type);
  if (const auto dropout = model.find("dropout"); dropout && dropout->number() != 0) {
    model.unsupported("dropout");
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.text(affix, "").empty()) model.unsupported(affix);
  }
}

}  // namespace

/// Collects a word's symbols, and merges them as soon as it meets a gap that no merge can span.
/// That changes no id, and keeps the work local where the word is a whole document.
class Bpe::Word {
 public:
  Word(const Bpe& model, Sample& ids) : model_(model), ids_(ids), start_(ids.size()) {}

  void add(TokenId id, unsigned char first_byte, unsigned char last_byte) {
    if (!model_.joinable_[last_byte_][first_byte]) merge();
    ids_.push_back(id);
    last_byte_ = last_byte;
  }

  void merge() {
    model_.merges_.apply(ids_, start_);
    start_ = ids_.size();
  }

 private:
  const Bpe& model_;
  Sample& ids_;
  std::size_t start_;
  unsigned char last_byte_ = 0;
};

Bpe::Bpe(const TokenizerSetting& model, Vocabulary vocabulary, const std::vector<MergeRule>& merges)
    : vocabulary_(std::move(vocabulary)),
      merges_(merges.size()),
      file_(model.file()),
      unknown_text_(model.text("unk_token", "")),
      fuses_unknown_(model.flag("fuse_unk", false)),
      prefers_whole_words_(model.flag("ignore_merges", false)) {
  refuse_unsupported(model);
  if (vocabulary_.empty()) model.damaged("has no vocabulary");
  for (const MergeRule& rule : merges) add_merge(rule, model);
  for (char32_t code = 0; code < low_characters_.size(); ++code) {
    low_characters_[code] = find(to_utf8(code));
  }
  if (model.flag("byte_fallback", false)) {
    for (std::size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
      byte_tokens_[byte] = find(fmt::format("<0x{:02X}>", byte));
    }
  }
}

TokenId Bpe::unknown_id() const {
  // Checked late, because byte-level models may name a token that they lack and never need.
  if (const auto id = find(unknown_text_)) return *id;
  throw InputError(
      file_,
      fmt::format("the text needs the unk_token '{}', which model.vocab lacks", unknown_text_),
      "give the data as token ids");
}

void Bpe::add_merge(const MergeRule& rule, const TokenizerSetting& model) {
  const std::string_view joined = rule.joined;
  const auto id_of = [&](std::string_view token) {
    const std::optional<TokenId> id = token.empty() ? std::nullopt : find(token);
    if (!id) model.damaged(fmt::format("has a merge with '{}', which its vocab lacks", token));
    return *id;
  };
  merges_.add(id_of(joined.substr(0, rule.split)), id_of(joined.substr(rule.split)), id_of(joined));
  joinable_[static_cast<unsigned char>(joined[rule.split - 1])].set(
      static_cast<unsigned char>(joined[rule.split]));
}

std::optional<TokenId> Bpe::find(std::string_view token) const {
  const auto found = vocabulary_.find(token);
  return found == vocabulary_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<TokenId> Bpe::find(Character character) const {
  return character.code < low_characters_.size() ? low_characters_[character.code]
                                                 : find(character.bytes);
}

bool Bpe::has_byte_tokens(std::string_view bytes) const {
  return std::ranges::all_of(bytes,
                             [&](unsigned char byte) { return byte_tokens_[byte].has_value(); });
}

void Bpe::encode(std::string_view word, Sample& ids) const {
  if (const auto whole = prefers_whole_words_ ? find(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  Word symbols(*this, ids);
  bool owes_unknown = false;
  const auto settle_unknown = [&] {
    if (std::exchange(owes_unknown, false)) {
      symbols.add(unknown_id(), unknown_text_.front(), unknown_text_.back());
    }
  };
  while (!word.empty()) {
    const Character character = first_character(word);
    word.remove_prefix(character.bytes.size());
    if (const auto id = find(character)) {
      settle_unknown();
      symbols.add(*id, character.bytes.front(), character.bytes.back());
    } else if (has_byte_tokens(character.bytes)) {
      // As in the `tokenizers` library, these overtake an unknown token that is still owed.
      for (const unsigned char byte : character.bytes) symbols.add(*byte_tokens_[byte], '<', '>');
    } else if (!unknown_text_.empty()) {
      if (!fuses_unknown_) settle_unknown();
      owes_unknown = true;
    }
  }
  settle_unknown();
  symbols.merge();
}

}  // namespace shardpress
