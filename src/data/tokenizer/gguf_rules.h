#pragma once

// What the writer and the reader of a GGUF vocabulary share.

#include <span>
#include <string>
#include <vector>

#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

enum class TokenKind : std::uint8_t {
  kNormal = 1,
  kUnknown,
  kControl,
  kUserDefined,
  kUnused,
  kByte
};

constexpr std::string_view kWordMark = "\u2581";

/// Splitting rules that llama.cpp has built in.
struct PreTokenizerRule {
  /// The values of `tokenizer.ggml.pre` that mean these rules. The first is written.
  std::vector<std::string> names;
  /// Applied in turn. Each keeps its matches apart from what lies between them.
  std::vector<std::string> patterns;
  /// Whether a word that is a token is taken whole, even if no merges reach it.
  bool takes_whole_words = false;
};

[[nodiscard]] std::span<const PreTokenizerRule> pre_tokenizer_rules();

/// Every way of making one of these tokens from two others, those of earlier tokens first. With
/// them, BPE merges as a tokenizer does that goes by the rank of the result.
[[nodiscard]] std::vector<MergeRule> merges_by_rank(const std::vector<std::string>& tokens,
                                                    const Vocabulary& vocabulary);

}  // namespace shardpress
