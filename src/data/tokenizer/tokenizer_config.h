#pragma once

// What transformers keeps beside a tokenizer that has no tokenizer.json.

#include <map>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

/// What tokenizer_config.json, special_tokens_map.json and added_tokens.json say, if they exist.
class TokenizerConfig {
 public:
  /// Reads the files in a model's folder. Throws `InputError`.
  explicit TokenizerConfig(const Path& folder);

  [[nodiscard]] TokenizerSetting settings() const { return {*settings_, path_, ""}; }
  /// The family, such as "llama" for LlamaTokenizerFast; the model's type if no class is named.
  [[nodiscard]] const std::string& family() const { return family_; }
  /// The class as "module.Class" if `auto_map` names its code, or else `tokenizer_class`, if any.
  [[nodiscard]] std::string class_name() const;

  /// The text of the special token that has a role such as "bos_token".
  [[nodiscard]] std::string token(const char* role, std::string otherwise) const;
  /// The texts of the special tokens of all roles.
  [[nodiscard]] std::vector<std::string> special_tokens() const;
  [[nodiscard]] const std::map<std::string, AddedToken>& added_tokens() const { return added_; }

  /// Throws the `InputError` for an unsupported tokenizer class, which it names.
  [[noreturn]] void refuse_family(const Path& vocabulary) const;

 private:
  Path path_;
  std::shared_ptr<Json> settings_;
  std::string family_;
  std::map<std::string, AddedToken> added_;
};

/// What a tokenizer.json would say of a folder's vocab.json and merges.txt, but for the added
/// tokens. Throws `InputError`.
[[nodiscard]] TokenizerFile read_vocab_files(const Path& folder, const TokenizerConfig& config);

}  // namespace shardpress
