#pragma once

// A run neither changes its inputs, nor publishes what it has read of two versions of them.

#include <map>
#include <string>
#include <vector>

#include "tensors/side_files.h"

namespace shardpress {

/// Every file that belongs to the source, including those that the output will not hold.
[[nodiscard]] std::vector<Path> files_of_source(const Checkpoint& source,
                                                const SideFiles& side_files);

/// A line that changes whenever the file is written, replaced or copied.
[[nodiscard]] std::string stamp_of_file(const Path& file);

/// Notices when files that are read throughout a run are written or replaced.
class FileWatch {
 public:
  void add(const Path& file) { stamps_.emplace(file, stamp_of_file(file)); }
  void add(const Checkpoint& source) {
    for (const Path& file : source.files()) add(file);
  }

  /// Throws `RunError` if one has changed since it was added.
  void check() const;

 private:
  std::map<Path, std::string> stamps_;
};

}  // namespace shardpress
