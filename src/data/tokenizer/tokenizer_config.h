#pragma once

// What transformers keeps beside a tokenizer that has no tokenizer.json.

#include <map>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

/// From tokenizer_config.json, special_tokens_map.json and added_tokens.json, which may be absent.
class TokenizerConfig {
 public:
  /// Throws `InputError`.
  explicit TokenizerConfig(const Path& folder);

  [[nodiscard]] TokenizerSetting settings() const { return {*settings_, path_, ""}; }
  /// "llama" for LlamaTokenizerFast. If no class is named, the model's type.
  [[nodiscard]] const std::string& family() const { return family_; }

  /// The text of a role such as "bos_token".
  [[nodiscard]] std::string token(const char* role, std::string otherwise) const;
  /// The texts of all roles.
  [[nodiscard]] std::vector<std::string> special_tokens() const;
  [[nodiscard]] const std::map<std::string, AddedToken>& added_tokens() const { return added_; }

  /// Throws an `InputError` that names the class.
  [[noreturn]] void refuse_family(const Path& vocabulary) const;

 private:
  Path path_;
  std::shared_ptr<Json> settings_;
  std::string family_;
  std::map<std::string, AddedToken> added_;
};

}  // namespace shardpress
