#pragma once

// The container of llama.cpp's files: typed keys, a list of tensors, and their data.

#include <string>
#include <vector>

#include "base/json.h"

namespace shardpress {

constexpr Index kGgufAlignment = 32;

struct GgufTensor {
  std::string name;
  std::uint32_t type = 0;
  /// In weights, outermost first.
  std::vector<Index> shape;
  /// Given to the writer. The reader leaves it, since it depends on the type.
  Index bytes = 0;
  /// From the start of the file, as the reader found it.
  Index offset = 0;
};

[[nodiscard]] bool is_gguf(const Path& file);

/// Adds a file's keys to the object `keys`, and returns its tensors. Lists of the vocabulary are
/// left out unless asked for. Text that is not UTF-8 is read as empty. Throws `InputError`.
std::vector<GgufTensor> read_gguf_header(const InputFile& file, Json& keys,
                                         bool with_vocabulary = false);

/// All that comes before the data, of which each tensor must be padded to `kGgufAlignment`. Numbers
/// get the types that llama.cpp expects: u32 and f32, and in lists i32 and f32.
[[nodiscard]] std::string make_gguf_header(const Json& keys,
                                           const std::vector<GgufTensor>& tensors);

}  // namespace shardpress
