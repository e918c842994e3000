#include "job/output_folder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include <sys/stat.h>
#include <unistd.h>
#include "base/strings.h"
#include "checkpoint/side_files.h"
#include "forward/budget.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr const char* kChecksumsName = "checksums.json";
constexpr const char* kLockName = "lock";
constexpr const char* kChooseAnother = "choose another output folder";

Path checksums_of(const Path& folder) { return folder / kRunFolder / kChecksumsName; }

bool lies_within(const Path& inner, const Path& outer) {
  const Path relative = inner.lexically_relative(outer);
  return !relative.empty() && *relative.begin() != "..";
}

Path real_path(const Path& path) {
  std::error_code error;
  const Path real = fs::weakly_canonical(fs::absolute(path), error);
  if (error) throw InputError(path, error.message(), "check the path and its permissions");
  return real;
}

std::vector<Path> entries_of(const Path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

bool holds_other_files(const Path& folder) {
  return std::ranges::any_of(entries_of(folder), [](const Path& entry) {
    const Path name = entry.filename();
    if (name == kRunFolder) return !fs::exists(entry / kLockName) && !fs::is_empty(entry);
    return name != "lost+found";
  });
}

// The files that the run before wrote here, if there was one.
std::vector<Path> old_files(const Path& folder) {
  if (!fs::exists(checksums_of(folder))) return {};
  const Json checksums = read_json_object(checksums_of(folder), kChooseAnother);
  std::vector<Path> files;
  for (const std::string& name : Fields(checksums, checksums_of(folder)).object("files").keys()) {
    const Path file = folder / name;
    if (lies_within(real_path(file.parent_path()), real_path(folder))) files.push_back(file);
  }
  return files;
}

void check_replaceable(const Path& folder, bool overwrite) {
  if (!fs::exists(folder)) return;
  if (!fs::is_directory(folder)) throw InputError(folder, "exists and is a file", kChooseAnother);
  if (!holds_other_files(folder)) return;
  if (!fs::exists(checksums_of(folder))) {
    throw InputError(folder,
                     "holds files that shardpress did not write, and --overwrite spares those",
                     "choose another output folder, or empty this one yourself");
  }
  const bool half_moved =
      !fs::exists(folder / kConfigName) && fs::exists(OutputFolder::staging(folder) / kConfigName);
  if (!overwrite && !half_moved) {
    throw InputError(folder, "already holds an output",
                     "add --overwrite to replace it, or choose another output folder");
  }
}

// Loaders prefer a single model.safetensors to an index, so a stray one would hide the new weights.
void check_nothing_in_the_way(const Path& folder, std::vector<std::string> names) {
  const std::vector<Path> ours = old_files(folder);
  names.emplace_back(kSingleFileName);
  for (const std::string& name : names) {
    const Path file = folder / name;
    if (!fs::exists(fs::symlink_status(file)) || std::ranges::count(ours, file) > 0) continue;
    throw InputError(file, "was not written by shardpress, and is in the way of the new output",
                     "move it elsewhere, or choose another output folder");
  }
}

InputError unusable(const Path& folder, const std::string& reason) {
  return {folder, "cannot be written: " + reason, kChooseAnother};
}

}  // namespace

void OutputFolder::check(const Path& folder, const Path& source, bool overwrite) {
  if (lies_within(real_path(folder), real_path(source)) ||
      lies_within(real_path(source), real_path(folder))) {
    throw InputError(folder, "overlaps the source, " + source.string() + ", which is never changed",
                     kChooseAnother);
  }
  try {
    check_replaceable(folder, overwrite);
  } catch (const fs::filesystem_error& error) {
    throw unusable(folder, error.code().message());
  }
  if (::access((nearest_existing(folder / kRunFolder) / ".").c_str(), W_OK | X_OK) != 0)
    throw unusable(folder, describe_errno(errno));
}

void OutputFolder::check_spares(const Path& folder, const Path& input) {
  if (!lies_within(real_path(input), real_path(folder / kRunFolder))) return;
  throw InputError(input, "belongs to the output that this job would replace",
                   "move it elsewhere first, or choose another output folder");
}

void OutputFolder::check_room(const Path& folder, const std::vector<std::string>& names,
                              Index bytes) {
  check_nothing_in_the_way(folder, names);
  check_free_space(folder, bytes - unfinished_bytes(folder), "the output needs",
                   "free some space, or choose another output folder");
}

Index OutputFolder::unfinished_bytes(const Path& folder) {
  constexpr Index kBlockBytes = 512;
  Index bytes = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(staging(folder), error), end; !error && entry != end;
       entry.increment(error)) {
    struct stat status{};  // Shards are written out of order, so they may have holes.
    if (::lstat(entry->path().c_str(), &status) == 0) bytes += status.st_blocks * kBlockBytes;
  }
  return bytes;
}

Path OutputFolder::staging(const Path& folder) { return folder / kRunFolder / "unfinished"; }

Path OutputFolder::staged_record(const Path& folder, const std::string& name) {
  return staging(folder) / kRunFolder / name;
}

OutputFolder::OutputFolder(Path folder, bool overwrite, const std::vector<std::string>& names,
                           Index bytes_needed)
    : folder_(std::move(folder)) {
  try {
    fs::create_directories(folder_ / kRunFolder);
    lock();
    check_replaceable(folder_, overwrite);  // Another job may have finished here since `check`.
    check_room(folder_, names, bytes_needed);
    fs::remove_all(staging(folder_));
    fs::create_directories(staging(folder_) / kRunFolder);
  } catch (const fs::filesystem_error& error) {
    throw unusable(folder_, error.code().message());
  }
}

void OutputFolder::lock() {
  const Path path = folder_ / kRunFolder / kLockName;
  lock_ = Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (lock_.get() < 0) throw unusable(folder_, describe_errno(errno));
  // Any other failure means that the file system has no locks.
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError(folder_, "another job is writing here",
                     "wait for it, or choose another output folder");
  }
}

void OutputFolder::remove_old_output() {
  const std::vector<Path> files = old_files(folder_);
  fs::remove(folder_ / kConfigName);
  sync_folder(folder_);
  for (const Path& file : files) fs::remove(file);
  for (const char* name : {kStatisticsName, kMasksName}) fs::remove(folder_ / kRunFolder / name);
}

void OutputFolder::publish(const FileRecords& files) {
  Json listed = Json::object();
  for (const auto& [name, record] : files) {
    listed[name] = {{"bytes", record.bytes}, {"xxh3_128", record.checksum}};
  }
  write_file(staged_record(folder_, kChecksumsName), pretty({{"version", 1}, {"files", listed}}));

  // At every moment, the checksums in place list whatever of ours is in the folder.
  remove_old_output();
  const Path staged = staging(folder_);
  for (const Path& record : entries_of(staged / kRunFolder)) {
    fs::rename(record, folder_ / kRunFolder / record.filename());
  }
  sync_folder(folder_ / kRunFolder);
  for (const auto& [name, record] : files) {
    if (name == kConfigName) continue;
    fs::create_directories((folder_ / name).parent_path());
    fs::rename(staged / name, folder_ / name);
  }
  sync_folder(folder_);
  fs::rename(staged / kConfigName, folder_ / kConfigName);
  sync_folder(folder_);
  std::error_code ignored;  // The output is whole, whatever becomes of the empty folders.
  fs::remove_all(staged, ignored);
}

void OutputFolder::discard() noexcept {
  try {
    for (const Path& entry : entries_of(staging(folder_))) {
      if (entry.filename() != kRunFolder) fs::remove_all(entry);
    }
    for (const char* name : {kStatisticsName, kMasksName}) fs::remove(staged_record(folder_, name));
  } catch (const std::exception&) {
    return;  // The run's own error matters more, and the next run clears the folder.
  }
}

}  // namespace shardpress
