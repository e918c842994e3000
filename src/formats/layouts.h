#pragma once

// The other frameworks' formats, as a table.

#include <set>
#include <span>

#include "formats/model_tensors.h"
#include "tensors/exported.h"

namespace shardpress {

struct LayoutRequest {
  FormatOptions options;
  std::optional<FloatType> cast;
  /// The output's own name.
  std::string name;
  Index max_shard_bytes = 0;
};

/// For tensors in files that `Checkpoint` opens, under other names or in other shapes.
struct TensorsReader {
  bool (*recognizes)(const Checkpoint& stored) = nullptr;
  ModelTensors (*read)(const ModelTensors& stored) = nullptr;
};

/// For a folder in which `Checkpoint` finds no weights.
struct FolderReader {
  bool (*recognizes)(const Path& folder) = nullptr;
  /// Adds the files that the tensors come from.
  ModelTensors (*read)(const Path& folder, std::set<Path>& files) = nullptr;
};

struct Layout {
  std::string_view name;
  /// From a dense model's tensors. Throws `InputError`.
  Exported (*write)(const ModelTensors& model, const LayoutRequest& request);
  /// Both give Hugging Face's tensors, and throw `InputError`. Either may be left out.
  TensorsReader tensors;
  FolderReader folder;
  /// The keys of `format_options` that it takes.
  std::vector<std::string> options;
  /// Otherwise it is given tensors that are already cast.
  bool casts = false;
  /// Otherwise the output is a folder.
  bool is_one_file = false;
  /// Whether a limit on the size of a shard applies.
  bool has_shards = false;
  /// What its loader insists that the file's name ends in.
  std::string_view suffix;
};

[[nodiscard]] std::span<const Layout> layouts();
/// Null for a format that is not among them.
[[nodiscard]] const Layout* find_layout(std::string_view name);
/// Of any format. Those that are not among them all have.
[[nodiscard]] bool has_shards(std::string_view format);

}  // namespace shardpress
