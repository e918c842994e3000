#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json.h"
#include "data/samples/samples.h"

namespace shardpress {

/// One value in a tokenizer.json. Asking for a key that is missing or of another type throws an
/// `InputError`. Null counts as missing. It keeps neither the value nor the path alive.
class TokenizerSetting {
 public:
  TokenizerSetting(const Json& value, const Path& file, std::string name);

  [[nodiscard]] std::optional<TokenizerSetting> find(const char* key) const;
  [[nodiscard]] TokenizerSetting at(const char* key) const;
  [[nodiscard]] bool flag(const char* key, bool otherwise) const;
  [[nodiscard]] std::string text(const char* key, std::string otherwise) const;

  [[nodiscard]] std::string text() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] TokenId id() const;
  [[nodiscard]] std::vector<TokenizerSetting> items() const;

  [[nodiscard]] const Path& file() const { return *file_; }

  /// Throws an `InputError` that names this setting, and says that `what` is not supported.
  [[noreturn]] void unsupported(const std::string& what) const;
  [[noreturn]] void damaged(const std::string& how) const;

 private:
  const Json* value_;
  const Path* file_;
  std::string name_;
};

/// `refuse_excess`, with the remedy for a tokenizer.json.
[[noreturn]] void refuse_tokenizer(const Path& file, std::string_view subject, Index limit,
                                   std::string_view unit);

struct TextHash {
  using is_transparent = void;
  std::size_t operator()(std::string_view text) const {
    return std::hash<std::string_view>()(text);
  }
};

using Vocabulary = std::unordered_map<std::string, TokenId, TextHash, std::equal_to<>>;

/// Two tokens that become one: the first `split` bytes of `joined`, and the rest.
struct MergeRule {
  std::string joined;
  std::size_t split = 0;
};

/// A parsed tokenizer.json. Its two large tables bypass the JSON tree, which would take several
/// times their memory.
struct TokenizerFile {
  TokenizerFile() = default;
  explicit TokenizerFile(const Path& file);

  [[nodiscard]] TokenizerSetting root() const { return {*tree, path, ""}; }

  Path path;
  std::shared_ptr<Json> tree;
  Vocabulary vocabulary;
  /// The merge rules, highest priority first.
  std::vector<MergeRule> merges;
};

}  // namespace shardpress
