#pragma once

#include <bitset>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "data/samples/samples.h"
#include "data/tokenizer/pipeline.h"

namespace shardpress {

struct AddedToken {
  TokenId id = 0;
  /// Whether the token matches only where no word character touches it.
  bool single_word = false;
  /// Whether a match also takes in the white space on its left.
  bool strips_left = false;
  bool strips_right = false;
};

/// Tokens that are found whole in the text, before the rest is cut into words.
class AddedTokens {
 public:
  /// Of two tokens with the same content, the first stays. Empty content is never found.
  void add(std::string_view content, AddedToken token);

  /// Appends the ids of the tokens in `piece`, the leftmost and then longest first, and hands the
  /// text around them to `sink`, all in the order of the text.
  void split(Piece piece, Sample& ids, const PieceSink& sink) const;

 private:
  struct Node {
    std::map<char, std::size_t> children;
    std::optional<AddedToken> token;
  };
  struct Match {
    Range bytes;
    AddedToken token;
  };

  [[nodiscard]] std::optional<Match> find(std::string_view text, Index from) const;

  std::vector<Node> trie_ = std::vector<Node>(1);
  std::bitset<256> first_bytes_;
};

}  // namespace shardpress
