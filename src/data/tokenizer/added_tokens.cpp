#include "data/tokenizer/added_tokens.h"

#include "base/unicode.h"

namespace shardpress {
namespace {

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(last_character(before).code)) ||
         (!after.empty() && is_word_character(first_character(after).code));
}

}  // namespace

void AddedTokens::add(std::string_view content, AddedToken token) {
  if (content.empty()) return;
  first_bytes_.set(static_cast<unsigned char>(content[0]));
  std::size_t node = 0;
  for (const char byte : content) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  if (!trie_[node].token) trie_[node].token = token;
}

std::optional<AddedTokens::Match> AddedTokens::find(std::string_view text, Index from) const {
  for (Index begin = from; begin < std::ssize(text); ++begin) {
    if (!first_bytes_[static_cast<unsigned char>(text[begin])]) continue;
    std::optional<Match> longest;
    const Node* node = trie_.data();
    for (Index at = begin; at < std::ssize(text); ++at) {
      const auto child = node->children.find(text[at]);
      if (child == node->children.end()) break;
      node = &trie_[child->second];
      if (node->token) longest = Match{{begin, at + 1}, *node->token};
    }
    if (longest) return longest;
  }
  return std::nullopt;
}

void AddedTokens::split(Piece piece, Sample& ids, const PieceSink& sink) const {
  const std::string_view text = piece.text;
  Index done = 0;
  for (auto match = find(text, 0); match; match = find(text, match->bytes.end)) {
    auto [bytes, token] = *match;
    const std::string_view before = text.substr(0, bytes.begin);
    const std::string_view after = text.substr(bytes.end);
    if (token.single_word && touches_word(before, after)) continue;
    if (token.strips_left) bytes.begin = std::max(done, std::ssize(without_trailing_space(before)));
    if (token.strips_right) bytes.end = std::ssize(text) - std::ssize(without_leading_space(after));
    if (done < bytes.begin) sink(piece.part({done, bytes.begin}));
    if (!bytes.empty()) ids.push_back(token.id);
    done = bytes.end;
  }
  if (done < std::ssize(text)) sink(piece.part({done, std::ssize(text)}));
}

}  // namespace shardpress
