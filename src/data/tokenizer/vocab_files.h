#pragma once

#include "data/tokenizer/tokenizer_config.h"

namespace shardpress {

/// What a tokenizer.json would say of a folder's vocab.json and merges.txt, but for the added
/// tokens. Throws `InputError`.
[[nodiscard]] TokenizerFile read_vocab_files(const Path& folder, const TokenizerConfig& config);

}  // namespace shardpress
