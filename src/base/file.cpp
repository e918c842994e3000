#include "base/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/strings.h"

namespace shardpress {
namespace {

constexpr int kReadAttempts = 4;
constexpr Index kWriteBehindBytes = Index{8} << 20;
constexpr Index kReadBackBytes = Index{1} << 20;
constexpr std::chrono::milliseconds kRetryPause{100};

std::atomic<Index> transfers = 0;

// Starts write-back early, or the disk would idle until the commit. The commit reports any failure.
void start_writing_out(const Descriptor& file, Range bytes) {
  ::sync_file_range(file.get(), bytes.begin, bytes.size(), SYNC_FILE_RANGE_WRITE);
}

void flush_and_rename(Descriptor descriptor, const Path& temporary, const Path& path) {
  if (::fsync(descriptor.get()) != 0) fail_to_write(path, "flush");
  ++transfers;
  // NFS may report a failed write only here.
  if (::close(descriptor.release()) != 0) fail_to_write(path, "close");
  move_file(temporary, path);
}

}  // namespace

Index file_transfers() { return transfers; }

bool write_all(const Descriptor& file, Index offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t put = ::pwrite(file.get(), bytes.data(), bytes.size(), offset);
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) return false;
    ++transfers;
    bytes = bytes.subspan(put);
    offset += put;
  }
  return true;
}

void move_file(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_to_write(to, "rename");
}

std::string describe_errno(int number) { return std::generic_category().message(number); }

void fail_to_write(const Path& path, std::string_view action, int number) {
  const bool no_room = number == ENOSPC || number == EDQUOT || number == EFBIG;
  throw RunError(path, fmt::format("cannot {}: {}", action, describe_errno(number)),
                 no_room ? "free some space, raise the quota, or choose another output folder"
                         : "check the file system and its permissions, then run the job again");
}

Path incomplete_path(const Path& path) { return path.string() + ".incomplete"; }

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

InputFile::InputFile(Path path)
    // O_NONBLOCK keeps a named pipe from hanging the open; regular files disregard it.
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (descriptor_.get() < 0 || ::fstat(descriptor_.get(), &status) != 0) {
    const int number = errno;
    if (std::error_code error; number == ENOENT && std::filesystem::is_symlink(path_, error)) {
      throw InputError(path_,
                       "is a link to " + std::filesystem::read_symlink(path_, error).string() +
                           ", which is missing",
                       "copy its folder again with `cp -rL`, or download it again");
    }
    throw InputError(path_, "cannot open: " + describe_errno(number),
                     "check the path, and that every node can read it");
  }
  if (!S_ISREG(status.st_mode)) {
    throw InputError(path_, S_ISDIR(status.st_mode) ? "is a folder" : "is not a regular file",
                     "give the path of a file");
  }
  size_ = status.st_size;
}

void InputFile::read(Index offset, std::span<std::byte> into) const {
  int failures = 0;
  while (!into.empty()) {
    const ssize_t got = ::pread(descriptor_.get(), into.data(), into.size(), offset);
    if (got > 0) {
      ++transfers;
      into = into.subspan(got);
      offset += got;
      continue;
    }
    const int number = got < 0 ? errno : 0;
    if (number == EINTR) continue;
    if (++failures == kReadAttempts) {
      throw RunError(path_,
                     fmt::format("cannot read at offset {}: {}", offset,
                                 got == 0 ? "the file has shrunk" : describe_errno(number)),
                     "check the file and its file system, then run the job again");
    }
    std::this_thread::sleep_for(kRetryPause * failures);
  }
}

std::string InputFile::read_text(Range bytes) const {
  std::string text(bytes.size(), '\0');
  read(bytes.begin, std::as_writable_bytes(std::span(text)));
  return text;
}

void InputFile::prefetch(Range bytes) const {
  if (bytes.empty()) return;  // A length of zero would mean the rest of the file.
  ::posix_fadvise(descriptor_.get(), bytes.begin, bytes.size(), POSIX_FADV_WILLNEED);
}

OutputFile::OutputFile(Path path)
    : path_(std::move(path)),
      temporary_(incomplete_path(path_)),
      descriptor_(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_.get() < 0) fail_to_write(path_, "create");
}

void OutputFile::append(std::span<const std::byte> bytes) {
  checksum_.add(bytes);
  if (!write_all(descriptor_, size_, bytes))
    fail_to_write(path_, fmt::format("write at offset {}", size_));
  size_ += std::ssize(bytes);
  if (size_ - released_ < kWriteBehindBytes) return;
  start_writing_out(descriptor_, {released_, size_});
  released_ = size_;
}

FileRecord OutputFile::commit() {
  flush_and_rename(std::move(descriptor_), temporary_, path_);
  return {.bytes = size_, .checksum = checksum_.hex()};
}

PatchedFile::PatchedFile(Path path)
    : path_(std::move(path)),
      descriptor_(::open(incomplete_path(path_).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {
  if (descriptor_.get() < 0) fail_to_write(path_, "create");
}

void PatchedFile::write(Index offset, std::span<const std::byte> bytes) {
  constexpr Index kWorthStarting = Index{256} << 10;
  if (!write_all(descriptor_, offset, bytes)) {
    fail_to_write(path_, fmt::format("write at offset {}", offset));
  }
  if (std::ssize(bytes) >= kWorthStarting)
    start_writing_out(descriptor_, {offset, offset + std::ssize(bytes)});
}

void PatchedFile::close() {
  if (::close(descriptor_.release()) != 0) fail_to_write(path_, "close");
}

ScratchFile::ScratchFile(const Path& folder, Index bytes) : folder_(folder) {
  // Not O_TMPFILE, which network file systems lack.
  std::string name = folder / "shardpress-scratch-XXXXXX";
  descriptor_ = Descriptor(::mkostemp(name.data(), O_CLOEXEC));
  if (descriptor_.get() < 0 || ::unlink(name.c_str()) != 0) fail("create");
  if (::fallocate(descriptor_.get(), 0, 0, bytes) == 0) return;
  if (errno != EOPNOTSUPP || ::ftruncate(descriptor_.get(), bytes) != 0) fail("make room for");
}

void ScratchFile::fail(std::string_view action) const {
  throw RunError(folder_,
                 fmt::format("cannot {} a scratch file: {}", action, describe_errno(errno)),
                 "free some space there, choose another folder with --scratch, or raise --memory");
}

void ScratchFile::write(Index offset, std::span<const std::byte> bytes) const {
  if (!write_all(descriptor_, offset, bytes)) fail("write");
}

void ScratchFile::read(Index offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got = ::pread(descriptor_.get(), into.data(), into.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got == 0) errno = EIO;
    if (got <= 0) fail("read");
    into = into.subspan(got);
    offset += got;
  }
}

Path nearest_existing(Path folder) {
  std::error_code ignored;
  for (folder = std::filesystem::absolute(folder);
       !std::filesystem::exists(folder, ignored) && folder.has_relative_path();) {
    folder = folder.parent_path();
  }
  return folder;
}

std::optional<Index> free_space(const Path& folder) {
  const std::filesystem::space_info space = std::filesystem::space(folder);
  // Some network file systems report no size at all.
  if (space.capacity == 0) return std::nullopt;
  return static_cast<Index>(space.available);
}

Index bytes_on_disk(const Path& folder) {
  constexpr Index kStatBlockBytes = 512;
  Index bytes = 0;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end;
       !error && entry != end; entry.increment(error)) {
    struct stat status{};  // Shards are written out of order, so they may have holes.
    if (::lstat(entry->path().c_str(), &status) == 0) bytes += status.st_blocks * kStatBlockBytes;
  }
  return bytes;
}

FileRecord commit_incomplete(const Path& path) {
  const Path temporary = incomplete_path(path);
  Descriptor descriptor(::open(temporary.c_str(), O_WRONLY | O_CLOEXEC));
  if (descriptor.get() < 0) fail_to_write(path, "flush");
  FileRecord record = record_of(InputFile(temporary));
  flush_and_rename(std::move(descriptor), temporary, path);
  return record;
}

FileRecord record_of(const InputFile& file) {
  Checksum checksum;
  std::vector<std::byte> buffer(std::min(file.size(), kReadBackBytes));
  for_each_piece({0, file.size()}, kReadBackBytes, [&](Range piece) {
    const std::span bytes = std::span(buffer).first(piece.size());
    file.read(piece.begin, bytes);
    checksum.add(bytes);
  });
  return {.bytes = file.size(), .checksum = checksum.hex()};
}

bool matches(const Path& path, const FileRecord& record) {
  if (!std::filesystem::is_regular_file(path)) return false;
  const InputFile file(path);
  return file.size() == record.bytes && record_of(file) == record;
}

std::string read_file(const Path& path) {
  const InputFile file(path);
  return file.read_text({0, file.size()});
}

FileRecord write_file(const Path& path, std::string_view text) {
  OutputFile file(path);
  file.append(std::as_bytes(std::span(text)));
  return file.commit();
}

void sync_folder(const Path& folder) {
  const Descriptor descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // EINVAL: this file system has no such operation.
  if (descriptor.get() < 0 || (::fsync(descriptor.get()) != 0 && errno != EINVAL)) {
    fail_to_write(folder, "flush");
  }
}

bool is_placeholder(std::string_view start) {
  return start.starts_with("version https://git-lfs") || start.starts_with("/annex/objects/");
}

void refuse_placeholder(std::string_view start, const std::string& where) {
  if (!is_placeholder(start)) return;
  throw InputError(where, "is a large-file placeholder; its content was never downloaded",
                   "run `git lfs pull` in its folder, or download it again");
}

void check_free_space(const Path& folder, Index bytes, const std::string& what,
                      const std::string& remedy) {
  const std::optional<Index> available = free_space(nearest_existing(folder));
  if (!available || *available >= bytes) return;
  throw InputError(folder,
                   fmt::format("{} {}, but only {} is free", what, format_bytes(bytes),
                               format_bytes(*available)),
                   remedy);
}

}  // namespace shardpress
