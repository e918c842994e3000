#include "io/zip.h"

#include "base/error.h"
#include "base/json.h"
#include "io/byte_cursor.h"

#include <nlohmann/json.hpp>

namespace shardpress {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDescriptor = "PK\7\10";
constexpr std::string_view kCentralHeader = "PK\1\2";
constexpr std::string_view kEnd64 = "PK\6\6";
constexpr std::string_view kLocator = "PK\6\7";
constexpr std::string_view kEnd = "PK\5\6";
constexpr Index kLocalHeaderBytes = 30;
constexpr Index kLocatorBytes = 20;
constexpr Index kEndBytes = 22;
/// What a 32-bit field holds if its real value is in the zip64 extra field.
constexpr Index kSeeZip64 = 0xFFFFFFFF;
constexpr Index kZip64Field = 1;

[[noreturn]] void refuse(const InputFile& file, const std::string& problem) {
  throw InputError(file.path(), "is truncated or damaged: its zip archive " + problem,
                   kGetFileAgain);
}

ByteCursor cursor_at(const InputFile& file, Index offset, std::string_view signature) {
  ByteCursor cursor(file, {0, file.size()});
  cursor.skip(offset);
  if (cursor.text(4) != signature)
    refuse(file, "lacks a header at offset " + std::to_string(offset));
  return cursor;
}

// The number of entries, and where their directory starts.
std::pair<Index, Index> find_directory(const InputFile& file) {
  constexpr Index kLongestComment = 0xFFFF;
  const Index from = std::max<Index>(file.size() - kEndBytes - kLongestComment, 0);
  const std::size_t found =
      ByteCursor(file, {from, file.size()}).text(file.size() - from).rfind(kEnd);
  if (found == std::string::npos) refuse(file, "has no directory at its end");
  const Index end = from + static_cast<Index>(found);
  ByteCursor locator(file, {std::max<Index>(end - kLocatorBytes, 0), file.size()});
  const bool is_zip64 = locator.text(4) == kLocator;
  locator.skip(4);
  ByteCursor record =
      is_zip64 ? cursor_at(file, locator.integer(8), kEnd64) : cursor_at(file, end, kEnd);
  record.skip(is_zip64 ? 28 : 6);
  const Index count = record.integer(is_zip64 ? 8 : 2);
  record.skip(is_zip64 ? 8 : 4);
  return {count, record.integer(is_zip64 ? 8 : 4)};
}

void read_zip64_field(ByteCursor& cursor, Index bytes, std::initializer_list<Index*> values) {
  const Index end = cursor.position() + bytes;
  while (cursor.position() + 4 <= end) {
    const Index kind = cursor.integer(2);
    const Index size = cursor.integer(2);
    const Index field_end = cursor.position() + size;
    for (Index* value : values) {
      if (kind == kZip64Field && *value == kSeeZip64) *value = cursor.integer(8);
    }
    cursor.skip(field_end - cursor.position());
  }
  cursor.skip(end - cursor.position());
}

std::string extra_field(Index kind, const std::string& content) {
  return little_endian(kind, 2) + little_endian(content.size(), 2) + content;
}

// The fields that local and central headers share, from the version needed to the name's length.
std::string common_fields(const std::string& name, std::uint32_t crc, Index bytes) {
  constexpr Index kZip64Version = 45;
  constexpr Index kUtf8AndDescriptor = 0x0808;
  const std::string size = little_endian(std::min(bytes, kSeeZip64), 4);
  return little_endian(kZip64Version, 2) + little_endian(kUtf8AndDescriptor, 2) +
         little_endian(0, 6) + little_endian(crc, 4) + size + size + little_endian(name.size(), 2);
}

}  // namespace

ZipReader::ZipReader(const InputFile& file) : file_(file) {
  const auto [count, start] = find_directory(file);
  if (count > limits::kTensors)
    refuse_excess(file.path(), "its zip archive", limits::kTensors, "entries", kGetFileAgain);
  ByteCursor cursor(file, {0, file.size()});
  cursor.skip(start);
  for (Index i = 0; i < count; ++i) {
    if (cursor.text(4) != kCentralHeader) refuse(file, "has a broken directory");
    cursor.skip(4);
    Entry entry{.flags = cursor.integer(2), .method = cursor.integer(2)};
    cursor.skip(8);
    Index packed = cursor.integer(4);
    entry.bytes = cursor.integer(4);
    const Index name_bytes = cursor.integer(2);
    const Index extra_bytes = cursor.integer(2);
    const Index comment_bytes = cursor.integer(2);
    cursor.skip(8);
    entry.header_offset = cursor.integer(4);
    const std::string name = cursor.text(name_bytes);
    read_zip64_field(cursor, extra_bytes, {&entry.bytes, &packed, &entry.header_offset});
    cursor.skip(comment_bytes);
    if (cursor.position() - start > limits::kHeaderBytes)
      refuse_excess(file.path(), "its zip directory", limits::kHeaderBytes, "bytes", kGetFileAgain);
    if (i == 0) first_name_ = name;
    entries_[name] = entry;
  }
}

Range ZipReader::locate(const std::string& name) const {
  if (!contains(name)) refuse(file_, "lacks the entry " + brief(name));
  const Entry& entry = entries_.at(name);
  if ((entry.flags & 1) != 0)
    throw InputError(file_.path(), "is encrypted", "decrypt it with the tool that made it");
  if (entry.method != 0) {
    throw InputError(file_.path(), "has compressed entries, which torch.save never writes",
                     "load it in PyTorch, and save it again");
  }
  ByteCursor header = cursor_at(file_, entry.header_offset, kLocalHeader);
  header.skip(22);
  const Index name_bytes = header.integer(2);
  header.skip(name_bytes + header.integer(2));
  return header.skip(entry.bytes);
}

void ZipWriter::add(const std::string& name, Index bytes,
                    const std::function<void(const ByteSink&)>& fill) {
  constexpr Index kAlignment = 64;
  constexpr Index kPaddingField = 0x4246;
  const Index offset = file_.size();
  const bool is_large = bytes >= kSeeZip64;
  std::string extra = is_large ? extra_field(kZip64Field, std::string(16, '\0')) : "";
  const Index unpadded = offset + kLocalHeaderBytes + std::ssize(name) + std::ssize(extra) + 4;
  extra += extra_field(kPaddingField, std::string(round_up(unpadded, kAlignment) - unpadded, 'Z'));
  append_text(file_, std::string(kLocalHeader) + common_fields(name, 0, is_large ? bytes : 0) +
                         little_endian(extra.size(), 2) + name + extra);
  std::uint32_t crc = 0;
  fill([&](std::span<const std::byte> piece) {
    crc = update_crc32(crc, piece);
    file_.append(piece);
  });
  const std::string size = little_endian(bytes, is_large ? 8 : 4);
  append_text(file_, std::string(kDescriptor) + little_endian(crc, 4) + size + size);

  const std::string wide =
      (is_large ? size + size : "") + (offset >= kSeeZip64 ? little_endian(offset, 8) : "");
  extra = wide.empty() ? "" : extra_field(kZip64Field, wide);
  directory_ += std::string(kCentralHeader) + little_endian(0, 2) +
                common_fields(name, crc, bytes) + little_endian(extra.size(), 2) +
                std::string(10, '\0') + little_endian(std::min(offset, kSeeZip64), 4) + name +
                extra;
  ++entries_;
}

void ZipWriter::add(const std::string& name, std::string_view content) {
  add(name, std::ssize(content),
      [&](const ByteSink& sink) { sink(std::as_bytes(std::span(content))); });
}

void ZipWriter::finish() {
  const Index start = file_.size();
  const Index bytes = std::ssize(directory_);
  const std::string count = little_endian(entries_, 8);
  const std::string short_count = little_endian(std::min<Index>(entries_, 0xFFFF), 2);
  append_text(file_, directory_);
  append_text(file_, std::string(kEnd64) + little_endian(44, 8) + little_endian(45, 2) +
                         little_endian(45, 2) + little_endian(0, 8) + count + count +
                         little_endian(bytes, 8) + little_endian(start, 8));
  append_text(file_, std::string(kLocator) + little_endian(0, 4) + little_endian(start + bytes, 8) +
                         little_endian(1, 4));
  append_text(file_, std::string(kEnd) + little_endian(0, 4) + short_count + short_count +
                         little_endian(bytes, 4) + little_endian(std::min(start, kSeeZip64), 4) +
                         little_endian(0, 2));
}

}  // namespace shardpress
