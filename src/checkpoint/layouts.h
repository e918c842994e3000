#pragma once

// The other frameworks' formats, as a table.

#include <span>

#include "checkpoint/exported.h"
#include "checkpoint/model_tensors.h"

namespace shardpress {

struct LayoutRequest {
  FormatOptions options;
  std::optional<FloatType> cast;
  /// The output's own name.
  std::string name;
  Index max_shard_bytes = 0;
};

struct Layout {
  std::string_view name;
  /// From a dense model's tensors. Throws `InputError`.
  Exported (*write)(const ModelTensors& model, const LayoutRequest& request);
  /// The keys of `format_options` that it takes.
  std::vector<std::string> options;
  /// Otherwise it is given tensors that are already cast.
  bool casts = false;
  /// Otherwise the output is a folder.
  bool is_one_file = false;
  /// What its loader insists that the file's name ends in.
  std::string_view suffix;
};

[[nodiscard]] std::span<const Layout> layouts();
/// Null for a format that is not among them.
[[nodiscard]] const Layout* find_layout(std::string_view name);

}  // namespace shardpress
