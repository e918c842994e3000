#pragma once

// Keeping local paths and host names out of what users publish.

#include <map>
#include <string>
#include <string_view>

#include "base/file.h"

namespace shardpress {

/// The last part of a path, also of one such as "." or "models/llama/".
[[nodiscard]] std::string base_name(const Path& path);

/// The base name of a model's folder or file. A hub name stays whole.
[[nodiscard]] std::string public_model_name(const std::string& model);

/// The text of a model's JSON settings, without the local paths that transformers notes there about
/// their origin, such as `_name_or_path`. All other bytes stay.
[[nodiscard]] std::string without_origin_paths(std::string text);

/// Paths and host names, each with what a published text says in its place.
class PrivateNames {
 public:
  /// Covers the path as it is given, made absolute, and with its links resolved.
  void add_path(const Path& path, const std::string& stand_in);
  void add_path(const Path& path) { add_path(path, base_name(path)); }
  /// Hosts are numbered in the order in which they are added.
  void add_host(const std::string& host);

  /// Also cuts any other absolute path down to its base name, and hides any host of a rank.
  [[nodiscard]] std::string conceal(std::string_view text) const;

  /// Adds the names that earlier runs have kept in this file, and keeps all there.
  void merge_with(const Path& file);

 private:
  std::map<std::string, std::string> stand_ins_;
  int hosts_ = 0;
};

}  // namespace shardpress
