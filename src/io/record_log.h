#pragma once

// A file that only grows, by lines that each carry their own checksum: 32 hexadecimal digits of the
// record's XXH3 hash, a space, and the record.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace shardpress {

/// The line for a record, which must have no line break.
[[nodiscard]] std::string seal_record(std::string_view record);

/// Visits the intact records in order, and returns how many are damaged. A last line that is cut
/// short is what a kill leaves, and does not count.
Index read_records(const Path& path, const std::function<void(std::string_view)>& visit);

/// Appends sealed records to a file. All members throw `RunError`.
class RecordLog {
 public:
  /// Creates the file, which must not exist yet.
  explicit RecordLog(Path path);

  /// Appends records, and returns once they are on disk.
  void append(const std::vector<std::string>& records);
  void close();
  [[nodiscard]] Index size() const { return size_; }

 private:
  Path path_;
  Descriptor descriptor_;
  Index size_ = 0;
};

}  // namespace shardpress
