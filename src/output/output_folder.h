#pragma once

#include <string>

#include "base/file.h"
#include "base/log.h"
#include "base/private_names.h"
#include "checkpoint/shard_writer.h"

namespace shardpress {

/// The names of the records in the run's own folder.
constexpr const char* kStatisticsName = "statistics.h5";
constexpr const char* kImatrixName = "imatrix.gguf";
constexpr const char* kMasksName = "masks.h5";
constexpr const char* kJobName = "job.json";
constexpr const char* kReportName = "report.json";
constexpr const char* kPageName = "report.html";
constexpr const char* kLogName = "log.txt";
/// What a finished output keeps of its journal.
constexpr const char* kJournalName = "journal.log";

/// The files that a finished output lists. Throws `InputError`.
[[nodiscard]] FileRecords read_checksums(const Path& folder, const std::string& remedy);
[[nodiscard]] Path checksums_of(const Path& folder);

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

  /// Throws `InputError` if one of the inputs is, or links to, a file that a new output replaces.
  static void check_spares_all(const Path& folder, const std::vector<Path>& inputs);

  /// Throws `InputError` unless there is room for files of these names and this total size, and no
  /// file or edit of the user's would be lost.
  static void check_room(const Path& folder, const std::vector<std::string>& names, Index bytes);
  /// The bytes that earlier runs have left, which the next uses or clears.
  [[nodiscard]] static Index unfinished_bytes(const Path& folder);

  /// Where committed files wait.
  [[nodiscard]] static Path staging(const Path& folder);
  /// A run's temporary folder, with an X for each letter that is chosen as it is made.
  [[nodiscard]] static Path temp_folder_pattern(const Path& folder);
  /// Where a run's own records go, inside the staging folder.
  [[nodiscard]] static Path staged_record(const Path& folder, const std::string& name);

  /// Gives another job a moment to end. Throws `InputError` if it does not.
  static void wait_until_free(const Path& folder);

  /// Removes what a run that was killed as it finished has left behind.
  static void tidy(const Path& folder);

  /// Creates the folder, locks out other jobs, and makes sure of room for files of these names and
  /// this total size. Files that a killed run had begun to move into place go back to the staging
  /// folder. Throws `InputError`.
  OutputFolder(Path folder, bool overwrite, const std::vector<std::string>& names,
               Index bytes_needed, Log& log);

  /// Forgets the work of earlier runs.
  void clear();
  /// A new folder for the files that this run has yet to commit. Those of earlier runs go, so a
  /// rank that has outlived its job can commit nothing more.
  [[nodiscard]] Path make_temp_folder();

  /// Adds the texts and the config, records the checksums and moves the staged files into place,
  /// with `names` concealed in the log. Of an old output, it removes only the files that its run
  /// wrote, and throws `InputError` if the user has edited one.
  void publish(FileRecords files, const std::map<std::string, std::string>& texts,
               const std::string& config, const PrivateNames& names);

  /// Frees the space of the files that a failed run had not committed.
  void clear_temp_folders() noexcept;
  /// Frees the space of all that a failed run had staged, but for its records.
  void discard() noexcept;

 private:
  void lock(Log& log);
  void undo_half_move();
  void remove_old_output();

  Path folder_;
  Descriptor lock_;
};

/// Moves committed files from one folder to another.
void move_files(const FileRecords& files, const Path& from, const Path& to);

}  // namespace shardpress
