#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <string_view>
#include <vector>

#include "base/unicode.h"
#include "data/tokenizer/merge_table.h"
#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

/// The `model` of a tokenizer.json: byte-pair encoding over characters.
class Bpe {
 public:
  Bpe(const TokenizerSetting& model, Vocabulary vocabulary, const std::vector<MergeRule>& merges);

  [[nodiscard]] std::optional<TokenId> find(std::string_view token) const;
  [[nodiscard]] Index size() const { return std::ssize(vocabulary_); }

  /// Appends the ids of a word, which may be a whole document.
  void encode(std::string_view word, Sample& ids) const;

 private:
  class Word;

  void add_merge(const MergeRule& rule, const TokenizerSetting& model);
  [[nodiscard]] std::optional<TokenId> find(Character character) const;
  [[nodiscard]] bool has_byte_tokens(std::string_view bytes) const;
  [[nodiscard]] TokenId unknown_id() const;

  Vocabulary vocabulary_;
  MergeTable merges_;
  /// Whether some merge joins a token that ends in one byte to a token that begins with another.
  std::array<std::bitset<256>, 256> joinable_;
  /// The tokens of the lowest code points, which include the whole byte-level alphabet.
  std::array<std::optional<TokenId>, 0x180> low_characters_;
  std::array<std::optional<TokenId>, 256> byte_tokens_;
  Path file_;
  /// The unknown token. If it is empty, characters that have no token are left out.
  std::string unknown_text_;
  bool fuses_unknown_;
  bool prefers_whole_words_;
};

}  // namespace shardpress
