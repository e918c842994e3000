#pragma once

#include "base/regex.h"
#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

/// Compiles an expression written for Oniguruma, the engine of the `tokenizers` library. Syntax
/// that PCRE2 would read in another way is translated, or refused as unsupported by `owner`.
[[nodiscard]] Regex compile_oniguruma(std::string_view pattern, const TokenizerSetting& owner);

}  // namespace shardpress
