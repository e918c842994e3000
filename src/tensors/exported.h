#pragma once

// An output's files as lazy tensors, before any of them is read or written.

#include <map>
#include <string>
#include <vector>

#include "tensors/foreign_files.h"

namespace shardpress {

/// A job's `format_options`. docs/migrating.md describes them.
struct FormatOptions {
  Index tp = 1;
  Index pp = 1;
  bool later_names = false;
  bool qkv_concat = true;
  bool mlp_concat = true;
  bool rearrange_rope = false;
  bool crc = false;
  bool use_ep = true;
  bool is_mtp = false;
  bool interleaved_gate = false;
  bool repack_w4a8 = false;
};

enum class Container { kSafetensors, kTorch, kPdparams, kMindSpore, kMindSporeWithCrc };

struct ExportedFile {
  std::string name;
  Container container = Container::kSafetensors;
  /// The file's tensors, in the order of their data.
  NamedTensors tensors;
  /// The `format` in a safetensors file's metadata. If this is empty, the file has no metadata.
  std::string framework;

  [[nodiscard]] std::vector<TensorSpec> specs() const {
    std::vector<TensorSpec> all;
    all.reserve(tensors.size());
    for (const auto& [own, tensor] : tensors) all.push_back({own, tensor.dtype, tensor.shape});
    return all;
  }
  [[nodiscard]] Index tensor_bytes() const {
    Index bytes = 0;
    for (const auto& [own, tensor] : tensors) bytes += tensor.bytes();
    return bytes;
  }
  /// Puts the tensors in the order that aligns each to its element.
  void sort_for_safetensors() {
    std::ranges::stable_sort(tensors, std::greater(),
                             [](const auto& each) { return each.second.dtype.bits; });
  }
};

struct Exported {
  std::vector<ExportedFile> files;
  /// The texts of small files beside the weights, such as an index, by name.
  std::map<std::string, std::string> texts;
  std::string config;
  /// Tensors that have no place in the layout.
  std::vector<std::string> dropped;
  std::vector<std::string> warnings;

  [[nodiscard]] Index tensor_bytes() const {
    Index bytes = 0;
    for (const ExportedFile& file : files) bytes += file.tensor_bytes();
    return bytes;
  }
  /// The names of all files but the config.
  [[nodiscard]] std::vector<std::string> file_names() const {
    std::vector<std::string> names;
    names.reserve(files.size() + texts.size());
    for (const ExportedFile& file : files) names.push_back(file.name);
    for (const auto& [name, text] : texts) names.push_back(name);
    return names;
  }
};

}  // namespace shardpress
