#include "io/record_log.h"

#include <fcntl.h>
#include <unistd.h>

namespace shardpress {
namespace {

constexpr std::size_t kChecksumDigits = 32;
constexpr Index kPieceBytes = Index{1} << 20;
// Far more than the record of a block with thousands of experts.
constexpr std::size_t kLongestLine = std::size_t{64} << 20;

bool is_intact(std::string_view line) {
  return line.size() > kChecksumDigits && line[kChecksumDigits] == ' ' &&
         line.starts_with(checksum_of_text(line.substr(kChecksumDigits + 1)));
}

}  // namespace

std::string seal_record(std::string_view record) {
  return checksum_of_text(record) + " " + std::string(record) + "\n";
}

Index read_records(const Path& path, const std::function<void(std::string_view)>& visit) {
  const InputFile file(path);
  Index damaged = 0;
  std::string line;
  for_each_piece({0, file.size()}, kPieceBytes, [&](Range bytes) {
    const std::string piece = file.read_text(bytes);
    for (std::string_view rest = piece;;) {
      const std::size_t end = rest.find('\n');
      if (line.size() < kLongestLine) line += rest.substr(0, end);
      if (end == std::string_view::npos) return;
      if (is_intact(line)) {
        visit(std::string_view(line).substr(kChecksumDigits + 1));
      } else {
        ++damaged;
      }
      line.clear();
      rest.remove_prefix(end + 1);
    }
  });
  return damaged;
}

RecordLog::RecordLog(Path path)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_.get() < 0) fail_to_write(path_, "create");
}

void RecordLog::append(const std::vector<std::string>& records) {
  if (records.empty()) return;
  std::string lines;
  for (const std::string& record : records) lines += seal_record(record);
  if (!write_all(descriptor_, size_, std::as_bytes(std::span(lines)))) {
    const int number = errno;
    // Part of a line would be in the way of a later, shorter one.
    [[maybe_unused]] const int ignored = ::ftruncate(descriptor_.get(), size_);
    fail_to_write(path_, "write at offset " + std::to_string(size_), number);
  }
  size_ += std::ssize(lines);
  if (::fsync(descriptor_.get()) != 0) fail_to_write(path_, "flush");
}

void RecordLog::close() {
  if (::close(descriptor_.release()) != 0) fail_to_write(path_, "close");
}

}  // namespace shardpress
