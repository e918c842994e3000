#include "data/tokenizer/rank_bpe.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/remedies.h"
#include "data/tokenizer/merge_loop.h"

namespace shardpress {

RankBpe::RankBpe(Vocabulary vocabulary, const Path& file) : vocabulary_(std::move(vocabulary)) {
  for (std::size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    const std::optional<TokenId> id = find(std::string(1, static_cast<char>(byte)));
    if (!id) {
      throw InputError(file, fmt::format("has no token for the byte 0x{:02X}", byte),
                       kCopyModelAgain);
    }
    byte_tokens_[byte] = *id;
  }
}

std::optional<TokenId> RankBpe::find(std::string_view bytes) const {
  const auto found = vocabulary_.find(bytes);
  return found == vocabulary_.end() ? std::nullopt : std::optional(found->second);
}

void RankBpe::encode(std::string_view word, Sample& ids) const {
  if (const std::optional<TokenId> whole = find(word)) {
    ids.push_back(*whole);
    return;
  }
  const std::size_t start = ids.size();
  for (const unsigned char byte : word) ids.push_back(byte_tokens_[byte]);
  merge_neighbours(ids, start, [&](TokenId /*left*/, TokenId /*right*/, Range bytes) {
    const std::optional<TokenId> id = find(word.substr(bytes.begin, bytes.size()));
    return id ? PairMerge{*id, static_cast<std::uint32_t>(*id)} : PairMerge{};
  });
}

}  // namespace shardpress
