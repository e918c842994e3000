#pragma once

// Which tensors a GGUF file has for a model, and what each is made from.

#include <string>
#include <vector>

#include "formats/gguf/architectures.h"
#include "tensors/lazy_tensor.h"

namespace shardpress {

struct GgufEntry {
  /// Without a suffix for MLA's `attn_kv_b`, which the file holds as two tensors.
  std::string name;
  /// The source's tensor, or one for each expert.
  std::vector<std::string> parts;
  /// That of a part.
  std::vector<Index> shape;
  bool is_stacked = false;
  /// -1 outside the blocks.
  Index block = -1;
  /// For each row in the file, the source's. Empty if they are in order.
  std::vector<Index> rows;
  /// The same for equal runs of columns.
  std::vector<Index> column_runs;
  /// Added to each value.
  float offset = 0;
  /// Whether the file holds -exp of each value.
  bool is_decay = false;
  /// For `attn_kv_b`: the heads, and the rows of each that give its keys.
  Index heads = 0;
  Index key_rows = 0;

  [[nodiscard]] bool is_latent() const { return heads > 0; }
  /// Whether llama.cpp takes it in types other than float32.
  [[nodiscard]] bool is_matrix() const;
  /// The columns that stay neighbours, which a block must divide.
  [[nodiscard]] Index columns_in_order() const {
    return shape.back() / std::max<Index>(std::ssize(column_runs), 1);
  }
  /// The shape in the file, of any entry but `attn_kv_b`.
  [[nodiscard]] std::vector<Index> stored_shape() const;
};

/// In the file's order. Throws `InputError` at a tensor that has no name there.
[[nodiscard]] std::vector<GgufEntry> list_gguf_entries(const GgufArchitecture& kind,
                                                       const Architecture& model,
                                                       const Path& where);

/// A matrix with the rows and the columns in the file's order, or with `back` in the source's.
[[nodiscard]] LazyTensor reordered_for_gguf(const GgufEntry& entry, LazyTensor matrix, bool back);
/// A float tensor as float32, with the file's values, or with `back` the source's.
[[nodiscard]] LazyTensor revalued_for_gguf(const GgufEntry& entry, const LazyTensor& tensor,
                                           bool back);

}  // namespace shardpress
