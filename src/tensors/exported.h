#pragma once

// An output's files as lazy tensors, before any of them is read or written.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "io/gguf_file.h"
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
  bool is_pure = false;
};

enum class Container { kSafetensors, kTorch, kPdparams, kMindSpore, kMindSporeWithCrc, kGguf };

struct ExportedFile {
  std::string name;
  Container container = Container::kSafetensors;
  /// The file's tensors, in the order of their data.
  NamedTensors tensors;
  /// The `format` in a safetensors file's metadata. If this is empty, the file has no metadata.
  std::string framework;
  /// For GGUF, all that comes before the data.
  std::string header;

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
  /// The rows that describe it in the table of loaders, among those of its format.
  std::set<std::string> traits;

  [[nodiscard]] Index tensor_bytes() const {
    Index bytes = 0;
    for (const ExportedFile& file : files) bytes += file.tensor_bytes();
    return bytes;
  }
  /// The bytes of files of safetensors or GGUF, with their headers.
  [[nodiscard]] Index file_bytes() const {
    Index bytes = 0;
    for (const ExportedFile& file : files) {
      const bool is_gguf = file.container == Container::kGguf;
      bytes +=
          std::ssize(is_gguf ? file.header : make_safetensors_header(file.specs(), file.framework));
      for (const auto& [name, tensor] : file.tensors)
        bytes += round_up(tensor.bytes(), is_gguf ? kGgufAlignment : 1);
    }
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
