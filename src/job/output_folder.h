#pragma once

#include <string>

#include "base/file.h"
#include "checkpoint/shard_writer.h"

namespace shardpress {

/// In the run's own folder, if the job keeps them.
constexpr const char* kStatisticsName = "statistics.h5";
constexpr const char* kMasksName = "masks.h5";

/// The folder that a job writes, as rank 0 manages it.
///
/// Files are written to a staging folder inside it, and moved into place with config.json last.
/// Until then no loader accepts the new output, and an old one stays whole.
class OutputFolder {
 public:
  /// Throws `InputError` if the folder is not ours to write. Changes nothing.
  static void check(const Path& folder, const Path& source, bool overwrite);

  /// Throws `InputError` if a new output in the folder would remove this input.
  static void check_spares(const Path& folder, const Path& input);

  /// Throws `InputError` unless there is room for files of these names and this total size.
  static void check_room(const Path& folder, const std::vector<std::string>& names, Index bytes);
  /// What a killed run has left, which the next clears.
  [[nodiscard]] static Index unfinished_bytes(const Path& folder);

  /// Where every rank writes.
  [[nodiscard]] static Path staging(const Path& folder);
  /// Where a run's own records go, inside the staging folder.
  [[nodiscard]] static Path staged_record(const Path& folder, const std::string& name);

  /// Creates the folder, locks out other jobs, and makes sure of room for files of these names and
  /// this total size. Throws `InputError`.
  OutputFolder(Path folder, bool overwrite, const std::vector<std::string>& names,
               Index bytes_needed);

  /// Records the checksums and moves the staged files into place. Of an old output, it removes only
  /// the files that its run wrote.
  void publish(const FileRecords& files);

  /// Frees the space of a failed run, and keeps its records.
  void discard() noexcept;

 private:
  void lock();
  void remove_old_output();

  Path folder_;
  Descriptor lock_;
};

}  // namespace shardpress
