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

/// Local paths and host names, each with the stand-in that replaces it in published text.
class PrivateNames {
 public:
  /// Hides a path in each spelling: as it is given, made absolute, and with its links resolved.
  void add_path(const Path& path, const std::string& stand_in);
  void add_path(const Path& path) { add_path(path, base_name(path)); }
  /// Hides a host name behind a number, which counts up in the order of the calls.
  void add_host(const std::string& host);

  /// The text with its stand-ins. Other absolute paths become base names, and other hosts "#?".
  [[nodiscard]] std::string conceal(std::string_view text) const;

  /// Adds the names that earlier runs have kept in this file, and keeps all there.
  void merge_with(const Path& file);

 private:
  std::map<std::string, std::string> stand_ins_;
  int hosts_ = 0;
};

}  // namespace shardpress
