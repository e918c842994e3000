#pragma once

// tiktoken's file of ranks. Each line has a token's bytes in base64, a space, and its rank.

#include "data/tokenizer/rank_bpe.h"

namespace shardpress {

/// Whether the file's first line is a token and a rank, which no SentencePiece model's is.
[[nodiscard]] bool is_rank_file(const Path& path);

/// Reads a rank file. Its ranks are the ids, and must count from 0 without a gap, in any order.
/// Throws `InputError`.
[[nodiscard]] RankBpe read_rank_file(const Path& path);

}  // namespace shardpress
