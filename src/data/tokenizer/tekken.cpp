#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "data/tokenizer/base64.h"
#include "data/tokenizer/rank_tokenizer.h"

namespace shardpress {
namespace {

TokenId read_tekken_start(const TokenizerSetting& root, TokenId special_count) {
  const std::optional<TokenizerSetting> listed = root.find("special_tokens");
  if (!listed) {
    // Up to version 7, a file may leave out a fixed list of 20 tokens, which begins <unk>, <s>.
    const std::string version = root.at("config").at("version").text();
    if (version != "v1" && version != "v2" && version != "v3" && version != "v7")
      root.damaged("lacks `special_tokens`, which version " + brief(version) + " needs");
    if (special_count < 20) root.damaged("leaves no room for the 20 usual special tokens");
    return 1;
  }
  for (const TokenizerSetting& token : listed->items()) {
    if (token.at("token_str").text() != "<s>") continue;
    const TokenId id = token.at("rank").id();
    if (id >= special_count) token.at("rank").damaged("is past config.default_num_special_tokens");
    return id;
  }
  listed->damaged("lacks the start token <s>");
}

// The file lists more tokens than the model has. Those in use take the `ids` in turn.
Vocabulary read_tekken_vocabulary(const TokenizerSetting& list, Range ids) {
  const std::vector<TokenizerSetting> items = list.items();
  if (std::ssize(items) < ids.size()) {
    list.damaged(fmt::format("has {} tokens, but config.default_vocab_size needs {}", items.size(),
                             ids.size()));
  }
  Vocabulary vocabulary;
  vocabulary.reserve(ids.size());
  for (Index rank = 0; rank < ids.size(); ++rank) {
    const TokenizerSetting& item = items[rank];
    if (item.at("rank").id() != rank) item.at("rank").damaged(fmt::format("is not {}", rank));
    std::optional<std::string> token = token_from_base64(item.at("token_bytes").text());
    if (!token) item.at("token_bytes").damaged("is not a token in base64");
    if (!vocabulary.try_emplace(std::move(*token), static_cast<TokenId>(ids.begin + rank)).second)
      item.damaged("repeats a token");
  }
  return vocabulary;
}

}  // namespace

RankTokenizer read_tekken(const Path& file) {
  refuse_placeholder(InputFile(file).first_bytes(), file);
  const Json tree = read_json_object(file, kCopyModelAgain);
  const TokenizerSetting root(tree, file, "");
  const TokenizerSetting config = root.at("config");
  const TokenizerSetting pattern = config.at("pattern");
  const TokenId special_count = config.at("default_num_special_tokens").id();
  const Range ids{special_count, config.at("default_vocab_size").id()};
  if (ids.empty()) config.at("default_vocab_size").damaged("leaves room only for special tokens");
  // mistral-common never looks for special tokens in a text.
  return {.file = file,
          .split = split_as_tiktoken(pattern.text(), pattern),
          .model = RankBpe(read_tekken_vocabulary(root.at("vocab"), ids), file),
          .start_tokens = {read_tekken_start(root, special_count)}};
}

}  // namespace shardpress
