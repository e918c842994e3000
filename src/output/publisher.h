#pragma once

// The one sequence by which `compress`, `convert` and `strip` make an output folder.

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "output/output_folder.h"
#include "stream/work.h"
#include "tensors/exported.h"
#include "tensors/side_files.h"

namespace shardpress {

/// Every file that belongs to the source, including those that the output will not hold.
[[nodiscard]] std::vector<Path> files_of_source(const Checkpoint& source,
                                                const SideFiles& side_files);

/// A line that changes whenever the file is written, replaced or copied.
[[nodiscard]] std::string stamp_of_file(const Path& file);

/// Notices when files that are read throughout a run are written or replaced, so that a run never
/// publishes what it has read of two versions of them.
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

/// Where an output goes, and what it comes from. Only rank 0 needs more than `output`.
struct Publication {
  Path output;
  bool overwrite = false;
  /// Whether a failed run keeps the files that it has committed, for the next run.
  bool resumes = false;
  /// The source as the user gave it, and the folder that holds its side files.
  std::string input;
  Path source;
  SideFiles side_files;
  /// The run's input files, none of which the output may replace.
  std::vector<Path> spared;
  /// The inputs that must not change during the run, as they were before it read them.
  FileWatch watch;
  /// Names to keep out of the records, besides those of the source, the output and the hosts.
  PrivateNames private_names;
};

/// An output on its way. Its methods are collective, and are called in their order.
class Publisher {
 public:
  /// Locks the folder, and throws `InputError` unless files of these names and this size fit it.
  Publisher(const HostContext& context, Publication publication,
            const std::vector<std::string>& names, Index bytes);
  /// Frees the disk space of a run that did not finish.
  ~Publisher();
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  /// Not collective. Forgets the work of earlier runs.
  void clear();
  /// Starts the log's file and copies the side files. Returns the run's temporary folder.
  Path begin();
  /// Writes files of weights into the staging folder, and returns the records of all ranks.
  [[nodiscard]] FileRecords write(const std::vector<ExportedFile>& files);
  /// Checks that no input has changed, adds the records, and moves all into place with config.json
  /// last. Rank 0 calls `make_report`, and then `make_page` with the report as it is published.
  /// If the report has `ranks`, rank 0's peak memory there is raised to cover all of this.
  void finish(FileRecords weights, const std::map<std::string, std::string>& texts,
              const std::string& config, const std::function<Json()>& make_report,
              const std::function<std::string(const Json&)>& make_page = nullptr);

 private:
  const HostContext& context_;
  Publication publication_;
  /// Set on rank 0.
  std::optional<OutputFolder> folder_;
  Path temp_folder_;
  FileRecords side_files_;
  /// Whether a failure would leave staged files that no later run can use.
  bool discards_ = false;
};

}  // namespace shardpress
