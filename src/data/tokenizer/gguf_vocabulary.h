#pragma once

// A tokenizer as the keys of a GGUF file, in both directions.

#include "base/fields.h"
#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

/// The keys under `tokenizer.` for a model whose embedding has `size` rows. `model` is its folder,
/// or a GGUF file. Throws `InputError` at a tokenizer that llama.cpp would not follow.
[[nodiscard]] Json make_gguf_vocabulary(const Path& model, const Fields& config, Index size);

/// The keys for the special tokens' roles and for the chat templates, which that includes.
[[nodiscard]] Json make_gguf_roles(const Path& model, const Fields& config,
                                   const std::vector<std::string>& tokens);

/// What a tokenizer.json would say of a GGUF file's tokenizer. Throws `InputError`.
[[nodiscard]] TokenizerFile read_gguf_tokenizer(const Path& path);

}  // namespace shardpress
