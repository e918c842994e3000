#pragma once

// Zip archives whose entries are stored as they are. Libraries hide where an entry's bytes lie,
// which ranks need in order to read only their share.

#include <map>
#include <string>

#include "io/tensor_file.h"

namespace shardpress {

/// Finds the entries of a zip or zip64 archive. All members throw `InputError`.
class ZipReader {
 public:
  explicit ZipReader(const InputFile& file);

  [[nodiscard]] const std::string& first_name() const { return first_name_; }
  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }
  /// Where the entry's bytes are in the file.
  [[nodiscard]] Range locate(const std::string& name) const;

 private:
  struct Entry {
    Index flags;
    Index method;
    Index bytes;
    Index header_offset;
  };

  const InputFile& file_;
  std::string first_name_;
  std::map<std::string, Entry> entries_;
};

/// Writes a zip64 archive with each entry aligned to 64 bytes, for readers that map the file.
class ZipWriter {
 public:
  explicit ZipWriter(OutputFile& file) : file_(file) {}

  /// Adds an entry, for which `fill` must give the sink exactly `bytes` bytes.
  void add(const std::string& name, Index bytes, const std::function<void(const ByteSink&)>& fill);
  void add(const std::string& name, std::string_view content);
  void finish();

 private:
  OutputFile& file_;
  std::string directory_;
  Index entries_ = 0;
};

}  // namespace shardpress
