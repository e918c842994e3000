#pragma once

#include <string_view>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/pipeline.h"
#include "text/tokenizer_file.h"

namespace shardpress {

/// Turns text into the ids that the `tokenizers` library gives for a BPE tokenizer.json.
/// As in transformers, the file's `truncation` and `padding` are not applied.
class Tokenizer {
 public:
  /// Throws an `InputError` if the file is damaged, or naming a part that is not supported.
  explicit Tokenizer(const Path& file) : Tokenizer(TokenizerFile(file)) {}

  /// The ids of the text alone. Requires valid UTF-8.
  [[nodiscard]] Sample encode(std::string_view text) const;

  /// What the post-processor puts before and after a text.
  [[nodiscard]] const Sample& start_tokens() const { return start_tokens_; }
  [[nodiscard]] const Sample& end_tokens() const { return end_tokens_; }

 private:
  explicit Tokenizer(TokenizerFile&& file);

  void read_added_tokens(const Setting& list);
  void read_post_processor(const std::optional<Setting>& setting);
  void read_template(const Setting& processor);

  Bpe model_;
  Pipeline normalizers_;
  Pipeline pre_tokenizers_;
  AddedTokens verbatim_tokens_;
  AddedTokens normalized_tokens_;
  Sample start_tokens_;
  Sample end_tokens_;
};

}  // namespace shardpress
