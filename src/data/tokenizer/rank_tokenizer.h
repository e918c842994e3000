#pragma once

// Tokenizers that their makers build on the tiktoken library.

#include <map>

#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/rank_bpe.h"

namespace shardpress {

/// The parts of such a tokenizer. Those that act on a text are in the order in which they do.
struct RankTokenizer {
  Path file;
  /// Tokens that transformers finds, before the maker's code sees the text between them.
  std::map<std::string, AddedToken> added_tokens;
  /// What the maker's code does to a text before it calls tiktoken.
  std::vector<Stage> normalizers;
  /// Tokens that tiktoken finds.
  std::map<std::string, AddedToken> special_tokens;
  /// The split pattern, which cuts a text into words.
  Stage split;
  RankBpe model;
  Sample start_tokens;
  /// For a rank file, the text of the split pattern.
  std::string pattern;
};

/// Reads Mistral's tekken.json, to give the ids of mistral-common. Throws `InputError`.
[[nodiscard]] RankTokenizer read_tekken(const Path& file);

/// Reads a model's rank file, if the folder has one and names a tokenizer class whose rules are
/// known. Throws `InputError`.
[[nodiscard]] std::optional<RankTokenizer> read_tiktoken(const Path& folder);

/// If a folder that `read_tiktoken` passed over has a rank file, throws the `InputError` for it.
void refuse_unknown_ranks(const Path& folder);

/// The stage that gives the matches of a split pattern, and drops what lies between them.
/// Syntax that PCRE2 would read unlike tiktoken is refused as unsupported by `owner`.
[[nodiscard]] Stage split_as_tiktoken(std::string_view pattern, const TokenizerSetting& owner);

/// The stage by which Meta's and Moonshot's code spares tiktoken long texts. It cuts after every
/// 400,000 characters, and after 25,000 in a row that are all white space, or all not.
void cut_long_text(Piece piece, const PieceSink& sink);

}  // namespace shardpress
