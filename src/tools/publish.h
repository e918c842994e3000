#pragma once

// The outputs of `convert` and `strip`, which are whole or absent, and do not resume.

#include "output/output_folder.h"
#include "output/source_guard.h"
#include "stream/host_context.h"
#include "tensors/exported.h"
#include "tensors/side_files.h"

namespace shardpress {

struct Publication {
  Path output;
  bool overwrite = false;
  /// Where the side files are. Only rank 0's list counts.
  Path source;
  SideFiles side_files;
  /// The source as the user gave it.
  std::string input;
  /// All of its files, none of which may be replaced.
  std::vector<Path> source_files;
  /// Its files of weights, from before they are read.
  FileWatch watch;

  std::vector<std::string> weight_files;
  Index tensors = 0;
  Index tensor_bytes = 0;
  /// Collective. Commits those files in a folder, and gives rank 0 the records of all.
  std::function<FileRecords(const Path&)> write;
  std::map<std::string, std::string> texts;
  std::string config;

  /// Sets the six above. `exported` must outlive this.
  void fill_from(const HostContext& context, const Exported& exported);
};

/// Collective. Adds what all reports have to `report`.
void publish_folder(const HostContext& context, const Publication& publication, Json report);

/// Throws `InputError` unless the file is ours to write. Changes nothing.
void check_single_output(const Path& file, const Checkpoint& source, bool overwrite);
/// Not collective. Writes the one file of `exported` to the publication's output, with its texts
/// beside it.
void publish_file(const Exported& exported, const Publication& publication, int threads, Log& log);

}  // namespace shardpress
