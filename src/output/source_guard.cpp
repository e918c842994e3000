#include "output/source_guard.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

namespace shardpress {

std::vector<Path> files_of_source(const Checkpoint& source, const SideFiles& side_files) {
  std::vector<Path> files(source.files().begin(), source.files().end());
  if (source.folder().empty() || !source.has_config()) return files;
  for (const char* name : {kConfigName, kIndexName}) files.push_back(source.folder() / name);
  for (const auto* names : {&side_files.carried, &side_files.left_behind}) {
    for (const std::string& name : *names) files.push_back(source.folder() / name);
  }
  return files;
}

std::string stamp_of_file(const Path& file) {
  // Opening it makes NFS ask the server, instead of its cache.
  const Descriptor opened(::open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (opened.get() < 0 || ::fstat(opened.get(), &status) != 0) return "absent\n";
  return fmt::format("{} {} {}.{} {}.{}\n", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

// Comparing the bytes that were read would miss a file that was replaced before its turn.
void FileWatch::check() const {
  for (const auto& [file, stamp] : stamps_) {
    if (stamp_of_file(file) == stamp) continue;
    throw RunError(file, "changed during the run, so the output could be a mix of two sources",
                   "run the command again once nothing writes to the source; compress keeps its "
                   "work if what it has read is the same");
  }
}

}  // namespace shardpress
