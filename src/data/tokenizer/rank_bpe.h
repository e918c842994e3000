#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

/// tiktoken's byte-pair encoding, which has no list of merges. Two neighbours merge if their joined
/// bytes are a token, and the lowest id goes first.
class RankBpe {
 public:
  /// Throws an `InputError` that names `file` unless each single byte is a token.
  RankBpe(Vocabulary vocabulary, const Path& file);

  [[nodiscard]] std::optional<TokenId> find(std::string_view bytes) const;
  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }
  [[nodiscard]] Index size() const { return std::ssize(vocabulary_); }

  /// Appends the ids of a word. A word that is a token is taken whole, even if no merges reach it.
  void encode(std::string_view word, Sample& ids) const;

 private:
  Vocabulary vocabulary_;
  std::array<TokenId, 256> byte_tokens_{};
};

}  // namespace shardpress
