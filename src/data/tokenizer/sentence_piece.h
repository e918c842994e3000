#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "data/samples/samples.h"

namespace sentencepiece {
class SentencePieceProcessor;
}

namespace shardpress {

/// A tokenizer.model, run by the SentencePiece library.
class SentencePiece {
 public:
  /// Loads the model. Throws `InputError`.
  explicit SentencePiece(const Path& file);

  [[nodiscard]] std::optional<TokenId> find(std::string_view token) const;
  [[nodiscard]] Index size() const;
  [[nodiscard]] std::string piece(TokenId id) const;
  [[nodiscard]] float score(TokenId id) const;
  [[nodiscard]] bool is_control(TokenId id) const;

  /// Appends a text's ids. Most models put a space before a text, which `is_start` allows.
  void encode(std::string_view text, bool is_start, Sample& ids) const;

 private:
  [[nodiscard]] Sample ids_of(const std::string& text) const;

  Path file_;
  std::shared_ptr<sentencepiece::SentencePieceProcessor> model_;
  std::size_t lead_tokens_ = 0;
  // The characters that no token joins to what is before them.
  std::string cut_before_;
};

}  // namespace shardpress
