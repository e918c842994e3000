#include "output/output_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "tensors/side_files.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr const char* kChecksumsName = "checksums.json";
constexpr const char* kLockName = "lock";
constexpr const char* kChooseAnother = "choose another output folder";
constexpr const char* kTempFolderPrefix = "shardpress-desk-";
// The ranks of a killed launcher live on for a second or two.
constexpr double kSecondsToWaitForLock = 5;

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

bool holds_weights(const Path& file) {
  return file.extension() == ".safetensors" || file.extension() == ".pdparams" ||
         file.extension() == ".gguf";
}

// Weights that differ from their checksum are taken for damaged, which --overwrite is there to
// mend.
void check_nothing_edited(const Path& folder) {
  const std::vector<Path> files = old_files(folder);
  if (files.empty()) return;
  const Json checksums = read_json_object(checksums_of(folder), kChooseAnother);
  const Fields listed = Fields(checksums, checksums_of(folder)).object("files");
  for (const std::string& name : listed.keys()) {
    const Path file = folder / name;
    if (std::ranges::count(files, file) == 0 || !fs::exists(file)) continue;
    if (holds_weights(name) && !Path(name).has_parent_path()) continue;
    const Fields record = listed.object(name);
    if (matches(file, {record.integer("bytes"), record.text("xxh3_128")})) continue;
    throw InputError(
        file, "was edited after shardpress wrote it, and replacing the output would lose that",
        "move it elsewhere or delete it, or choose another output folder");
  }
}

bool is_half_moved(const Path& folder) {
  return !fs::exists(folder / kConfigName) &&
         fs::exists(OutputFolder::staging(folder) / kConfigName);
}

void write_checksums(const Path& path, const FileRecords& files) {
  Json listed = Json::object();
  for (const auto& [name, record] : files) {
    listed[name] = {{"bytes", record.bytes}, {"xxh3_128", record.checksum}};
  }
  write_file(path, pretty({{"version", 1}, {"files", listed}}));
}

Descriptor open_lock(const Path& folder) {
  const Path path = folder / kRunFolder / kLockName;
  return Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
}

// Returns 0 once the lock is held, and otherwise errno.
int try_lock(const Descriptor& lock) {
  return ::flock(lock.get(), LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
}

// Returns 0 once the lock is held, or errno if the file system has no locks.
int wait_for_lock(const Path& folder, const Descriptor& lock) {
  const Stopwatch watch;
  int refusal = try_lock(lock);
  for (; refusal == EWOULDBLOCK; refusal = try_lock(lock)) {
    if (watch.seconds() > kSecondsToWaitForLock) {
      throw InputError(folder, "another job is writing here",
                       "wait for it, or choose another output folder");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return refusal;
}

void check_replaceable(const Path& folder, bool overwrite) {
  if (!fs::exists(folder)) return;
  if (!fs::is_directory(folder)) throw InputError(folder, "exists and is a file", kChooseAnother);
  if (!holds_other_files(folder)) return;
  if (!fs::exists(checksums_of(folder))) {
    // A run of ours has begun here, and what has been added since, such as a log, may stay.
    if (fs::exists(OutputFolder::staged_record(folder, kLogName))) return;
    throw InputError(
        folder, "holds files that shardpress did not write, which even --overwrite will not remove",
        "choose another output folder, or empty this one yourself");
  }
  if (!overwrite && !is_half_moved(folder) && !old_files(folder).empty()) {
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

Path checksums_of(const Path& folder) { return folder / kRunFolder / kChecksumsName; }

FileRecords read_checksums(const Path& folder, const std::string& remedy) {
  const Path path = checksums_of(folder);
  const Json json = read_json_object(path, remedy);
  const Fields checksums(json, path);
  if (checksums.integer("version") != 1) {
    throw checksums.error("version", "is not 1", "use the shardpress that wrote this output");
  }
  const Fields files = checksums.object("files");
  FileRecords records;
  for (const std::string& name : files.keys()) {
    const Path file = Path(name).lexically_normal();
    if (file.empty() || file.is_absolute() || *file.begin() == "..") {
      throw files.error(name, "points outside the output", remedy);
    }
    records[name] = {files.object(name).integer("bytes"), files.object(name).text("xxh3_128")};
  }
  return records;
}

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

void OutputFolder::check_spares_all(const Path& folder, const std::vector<Path>& inputs) {
  std::set<Path> replaced;
  for (const Path& file : old_files(folder))
    replaced.insert(real_path(file.parent_path()) / file.filename());
  const Path unfinished = real_path(staging(folder));
  for (const Path& input : inputs) {
    std::error_code error;
    const Path real = fs::canonical(input, error);
    if (error || (!replaced.contains(real) && !lies_within(real, unfinished))) continue;
    throw InputError(input,
                     "is, or links to, a file of the output that would be replaced, and an input "
                     "is never changed",
                     "choose another output folder, or copy the input with `cp -rL`");
  }
}

void OutputFolder::check_room(const Path& folder, const std::vector<std::string>& names,
                              Index bytes) {
  check_nothing_in_the_way(folder, names);
  check_nothing_edited(folder);
  check_free_space(folder, bytes - unfinished_bytes(folder), "the output needs",
                   "free some space, or choose another output folder");
}

Index OutputFolder::unfinished_bytes(const Path& folder) { return bytes_on_disk(staging(folder)); }

Path OutputFolder::staging(const Path& folder) { return folder / kRunFolder / "unfinished"; }

Path OutputFolder::staged_record(const Path& folder, const std::string& name) {
  return staging(folder) / kRunFolder / name;
}

void OutputFolder::wait_until_free(const Path& folder) {
  std::error_code ignored;
  if (fs::exists(folder / kRunFolder / kLockName, ignored))
    wait_for_lock(folder, open_lock(folder));
}

void OutputFolder::tidy(const Path& folder) {
  // With a job's file in it, it is the work of a job that will replace the output.
  if (!fs::exists(staging(folder)) || fs::exists(staged_record(folder, kJobName))) return;
  const Descriptor lock = open_lock(folder);
  std::error_code ignored;
  if (try_lock(lock) != EWOULDBLOCK) fs::remove_all(staging(folder), ignored);
}

OutputFolder::OutputFolder(Path folder, bool overwrite, const std::vector<std::string>& names,
                           Index bytes_needed, Log& log)
    : folder_(std::move(folder)) {
  try {
    fs::create_directories(folder_ / kRunFolder);
    lock(log);
    check_replaceable(folder_, overwrite);  // Another job may have finished here since `check`.
    if (is_half_moved(folder_)) undo_half_move();
    fs::remove(staging(folder_) / kConfigName);
    clear_temp_folders();
    check_room(folder_, names, bytes_needed);
  } catch (const fs::filesystem_error& error) {
    throw unusable(folder_, error.code().message());
  }
}

void OutputFolder::lock(Log& log) {
  lock_ = open_lock(folder_);
  if (lock_.get() < 0) throw unusable(folder_, describe_errno(errno));
  const int refusal = wait_for_lock(folder_, lock_);
  if (refusal == 0) return;
  log.warn(fmt::format("{} cannot be locked ({}), so a second job on it would end this one",
                       folder_.string(), describe_errno(refusal)));
}

void OutputFolder::undo_half_move() {
  const Path staged = staging(folder_);
  check_nothing_edited(folder_);
  fs::create_directories(staged / kRunFolder);
  // The new checksums move before the files that they list.
  if (!fs::exists(staged_record(folder_, kChecksumsName))) {
    for (const Path& file : old_files(folder_)) {
      if (holds_weights(file) && fs::exists(file) && fs::equivalent(file.parent_path(), folder_))
        move_file(file, staged / file.filename());
    }
  }
  const Path log = folder_ / kRunFolder / kLogName;
  if (fs::exists(log) && !fs::exists(staged_record(folder_, kLogName)))
    move_file(log, staged_record(folder_, kLogName));
  remove_old_output();
  write_checksums(checksums_of(folder_), {});
}

void OutputFolder::clear() { fs::remove_all(staging(folder_)); }

Path OutputFolder::temp_folder_pattern(const Path& folder) {
  return staging(folder) / (kTempFolderPrefix + std::string("XXXXXX"));
}

Path OutputFolder::make_temp_folder() {
  fs::create_directories(staging(folder_) / kRunFolder);
  std::string temp_folder = temp_folder_pattern(folder_);
  if (::mkdtemp(temp_folder.data()) == nullptr) fail_to_write(staging(folder_), "create a folder");
  return temp_folder;
}

void OutputFolder::remove_old_output() {
  const std::vector<Path> files = old_files(folder_);
  fs::remove(folder_ / kConfigName);
  sync_folder(folder_);
  for (const Path& file : files) {
    fs::remove(file);
    // Its folders go too, once they are empty.
    Path above = file.lexically_relative(folder_).parent_path();
    while (!above.empty() && ::rmdir((folder_ / above).c_str()) == 0) above = above.parent_path();
  }
  for (const char* name :
       {kStatisticsName, kImatrixName, kMasksName, kJobName, kJournalName, kPageName})
    fs::remove(folder_ / kRunFolder / name);
}

void OutputFolder::publish(FileRecords files, const std::map<std::string, std::string>& texts,
                           const std::string& config, const PrivateNames& names) {
  const Path staged = staging(folder_);
  for (const auto& [name, text] : texts) {
    // A text that takes the place of a copied file keeps that file's permissions.
    if (files.contains(name)) move_file(staged / name, incomplete_path(staged / name));
    files[name] = write_file(staged / name, without_origin_paths(text));
  }
  // The user may have been at work in the folder since the run began.
  std::vector<std::string> new_names{kConfigName};
  for (const auto& [name, record] : files) new_names.push_back(name);
  check_nothing_in_the_way(folder_, new_names);
  check_nothing_edited(folder_);

  const Path log = staged_record(folder_, kLogName);
  // A silent log has no file.
  if (fs::exists(log)) write_file(log, names.conceal(read_file(log)));
  const std::string public_config = without_origin_paths(config);
  FileRecords all = files;
  all[kConfigName] = {std::ssize(public_config), checksum_of_text(public_config)};
  write_checksums(staged_record(folder_, kChecksumsName), all);
  write_file(staged / kConfigName, public_config);
  sync_folder(staged);

  // At every moment, the checksums in place list whatever of ours is in the folder.
  remove_old_output();
  for (const Path& record : entries_of(staged / kRunFolder)) {
    move_file(record, folder_ / kRunFolder / record.filename());
  }
  sync_folder(folder_ / kRunFolder);
  move_files(files, staged, folder_);
  sync_folder(folder_);
  move_file(staged / kConfigName, folder_ / kConfigName);
  sync_folder(folder_);
  std::error_code ignored;  // The output is whole, whatever becomes of the rest.
  fs::remove_all(staged, ignored);
}

void OutputFolder::clear_temp_folders() noexcept {
  try {
    for (const Path& entry : entries_of(staging(folder_))) {
      if (!entry.filename().string().starts_with(kTempFolderPrefix)) continue;
      // Under another name, nothing more can be added to it.
      const Path old = entry.string() + "-old";
      std::error_code ignored;
      fs::rename(entry, old, ignored);
      fs::remove_all(old, ignored);
    }
  } catch (const std::exception&) {
    return;  // There is no staging folder.
  }
}

void OutputFolder::discard() noexcept {
  try {
    for (const Path& entry : entries_of(staging(folder_))) {
      if (entry.filename() != kRunFolder) fs::remove_all(entry);
    }
  } catch (const std::exception&) {
    return;  // The run's own error matters more, and the next run clears the folder.
  }
}

void move_files(const FileRecords& files, const Path& from, const Path& to) {
  for (const auto& [name, record] : files) {
    fs::create_directories((to / name).parent_path());
    move_file(from / name, to / name);
  }
}

}  // namespace shardpress
