#pragma once

#include <string_view>
#include <variant>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/rank_tokenizer.h"
#include "data/tokenizer/sentence_piece.h"
#include "data/tokenizer/tokenizer_config.h"

namespace shardpress {

/// Turns text into the ids that the `tokenizers` library gives for a BPE tokenizer.json.
/// As in transformers, the file's `truncation` and `padding` are not applied.
/// Without that file, it follows the SentencePiece library, tiktoken, or transformers.
class Tokenizer {
 public:
  /// Throws an `InputError` if the file is damaged, or naming a part that is not supported.
  explicit Tokenizer(const Path& file) : Tokenizer(TokenizerFile(file)) {}

  /// The tokenizer of whichever files a model's folder has; nothing if none. A GGUF file
  /// may stand for the folder. Throws `InputError`.
  [[nodiscard]] static std::optional<Tokenizer> of_model(const Path& folder);

  /// An estimate of the bytes of memory that loading the tokenizer took.
  [[nodiscard]] Index memory_bytes() const { return memory_bytes_; }

  /// The token ids of a text, without start and end tokens. Requires valid UTF-8.
  [[nodiscard]] Sample encode(std::string_view text) const;

  /// The token ids that the post-processor puts before a text.
  [[nodiscard]] const Sample& start_tokens() const { return start_tokens_; }
  [[nodiscard]] const Sample& end_tokens() const { return end_tokens_; }

 private:
  explicit Tokenizer(TokenizerFile&& file);
  explicit Tokenizer(RankTokenizer&& parts);
  Tokenizer(const Path& file, const TokenizerConfig& config);

  [[nodiscard]] std::optional<TokenId> find(std::string_view token) const;
  [[nodiscard]] TokenId model_size() const;

  /// A family's special tokens, for a tokenizer_config.json that does not name them.
  struct Defaults {
    const char* start;
    const char* end;
    const char* unknown;
    bool adds_start;
  };
  void apply(const TokenizerConfig& config, const Defaults& defaults);

  void read_added_tokens(const TokenizerSetting& list);
  void read_post_processor(const std::optional<TokenizerSetting>& setting);
  void read_template(const TokenizerSetting& processor);

  std::variant<Bpe, RankBpe, SentencePiece> model_;
  Index memory_bytes_ = 0;
  /// For SentencePiece: whether a text gets a space at its start, and after an added token.
  bool spaces_start_ = true;
  bool spaces_rest_ = false;
  Pipeline normalizers_;
  Pipeline pre_tokenizers_;
  AddedTokens verbatim_tokens_;
  AddedTokens normalized_tokens_;
  Sample start_tokens_;
  Sample end_tokens_;
};

}  // namespace shardpress
