#pragma once

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/checksum.h"
#include "base/range.h"

namespace shardpress {

using Path = std::filesystem::path;

/// Owns a file descriptor; a negative one means none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  [[nodiscard]] int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

/// A regular file, read with `pread`. Mapping it would turn a file-system fault into SIGBUS.
class InputFile {
 public:
  /// Throws `InputError` if the file is missing, unreadable or not a regular file.
  explicit InputFile(Path path);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] Index size() const { return size_; }

  /// Fills all of `into`, retrying a transient fault a few times. Throws `RunError`.
  void read(Index offset, std::span<std::byte> into) const;
  [[nodiscard]] std::string read_text(Range bytes) const;

  /// Enough of the start of the file to tell what kind it is.
  [[nodiscard]] std::string first_bytes() const {
    return read_text({0, std::min<Index>(size_, 64)});
  }

  /// Asks the system to start reading these bytes into its cache.
  void prefetch(Range bytes) const;

 private:
  Path path_;
  Descriptor descriptor_;
  Index size_ = 0;
};

/// The size and XXH3 checksum of a file, as it was committed to disk.
struct FileRecord {
  Index bytes = 0;
  std::string checksum;

  friend bool operator==(const FileRecord&, const FileRecord&) = default;
};

/// The size and checksum of a file, found by reading all of it.
[[nodiscard]] FileRecord record_of(const InputFile& file);
/// Whether the file exists, with the size and checksum of the record.
[[nodiscard]] bool matches(const Path& path, const FileRecord& record);

/// A file that appears under its name only once it is whole and on disk. Throws `RunError`.
class OutputFile {
 public:
  explicit OutputFile(Path path);

  void append(std::span<const std::byte> bytes);
  [[nodiscard]] Index size() const { return size_; }
  FileRecord commit();

 private:
  Path path_;
  Path temporary_;
  Descriptor descriptor_;
  Checksum checksum_;
  Index size_ = 0;
  /// The bytes that the system has been told to start writing out.
  Index released_ = 0;
};

/// Writes parts of `incomplete_path(path)` in any order, for `commit_incomplete`. Throws
/// `RunError`.
class PatchedFile {
 public:
  /// Opens or creates the incomplete file, without truncating it.
  explicit PatchedFile(Path path);

  void write(Index offset, std::span<const std::byte> bytes);
  void close();

 private:
  Path path_;
  Descriptor descriptor_;
};

/// A temporary file that has no name, so that it goes when the process ends in any way. Throws
/// `RunError`.
class ScratchFile {
 public:
  ScratchFile(const Path& folder, Index bytes);

  void write(Index offset, std::span<const std::byte> bytes) const;
  void read(Index offset, std::span<std::byte> into) const;

 private:
  [[noreturn]] void fail(std::string_view action) const;

  Path folder_;
  Descriptor descriptor_;
};

/// The folder, or the nearest one above it that exists.
[[nodiscard]] Path nearest_existing(Path folder);
/// Bytes that an ordinary user can still write in a folder; nothing if its file system won't say.
[[nodiscard]] std::optional<Index> free_space(const Path& folder);

/// Bytes of disk that the files in and below a folder take; 0 if there is no such folder.
[[nodiscard]] Index bytes_on_disk(const Path& folder);

/// Where a file is written until it is committed.
[[nodiscard]] Path incomplete_path(const Path& path);
/// Commits, as `OutputFile` does, what a library has written to `incomplete_path(path)` and closed.
FileRecord commit_incomplete(const Path& path);

[[nodiscard]] std::string read_file(const Path& path);
FileRecord write_file(const Path& path, std::string_view text);

/// Writes all the bytes at an offset, or returns false with the reason in `errno`.
[[nodiscard]] bool write_all(const Descriptor& file, Index offset,
                             std::span<const std::byte> bytes);
/// Renames a file, and replaces `to` if that exists. Throws `RunError`.
void move_file(const Path& from, const Path& to);

/// How many reads, writes and flushes this process has finished.
[[nodiscard]] Index file_transfers();

/// Makes the creations, renames and removals in a folder durable.
void sync_folder(const Path& folder);

/// Whether these first bytes of a file are what Git LFS or git-annex leaves in place of content.
[[nodiscard]] bool is_placeholder(std::string_view start);
/// Throws an `InputError` that names `where` if a file's first bytes are a large-file placeholder.
void refuse_placeholder(std::string_view start, const std::string& where);

/// The system's wording for an `errno` value.
[[nodiscard]] std::string describe_errno(int number);
/// Throws the `RunError` for an `errno` value; `action` follows "cannot".
[[noreturn]] void fail_to_write(const Path& path, std::string_view action, int number = errno);

/// Throws `InputError` unless the folder, or the one that it will be made in, has `bytes` free.
void check_free_space(const Path& folder, Index bytes, const std::string& what,
                      const std::string& remedy);

}  // namespace shardpress
