#include "io/mindspore_file.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "io/byte_cursor.h"
#include "io/foreign_types.h"

namespace shardpress {
namespace {

constexpr Index kSliceBytes = Index{512} << 20;
constexpr std::string_view kCrcLabel = "crc_num";
constexpr Index kTrailerBytes = 17;

// Protobuf's keys: a field's number, and its wire type.
constexpr char kFirstField = 0x0A;
constexpr char kSecondField = 0x12;
constexpr char kThirdField = 0x1A;
constexpr char kExtent = 0x08;

std::string trailer_for(std::uint32_t crc) {
  std::string number = little_endian(crc, 4) + std::string(6, '\0');
  std::ranges::reverse(number);
  return std::string(kCrcLabel) + number;
}

// Checks the CRC, if the file ends with one, and returns the part that holds the records.
Range check_crc(const InputFile& file) {
  constexpr Index kPieceBytes = 1 << 20;
  const Range body{0, file.size() - kTrailerBytes};
  if (body.end < 0) return {0, file.size()};
  const std::string trailer = ByteCursor(file, {body.end, file.size()}).text(kTrailerBytes);
  if (!trailer.starts_with(kCrcLabel)) return {0, file.size()};
  std::uint32_t crc = 0;
  Bytes buffer;
  for_each_piece(body, kPieceBytes, [&](Range piece) {
    buffer.resize(piece.size());
    file.read(piece.begin, buffer);
    crc = update_crc32(crc, buffer);
  });
  if (trailer == trailer_for(crc)) return body;
  throw InputError(file.path(), "is damaged: it does not match its CRC", kGetFileAgain);
}

struct Record {
  std::string name;
  std::string type;
  std::vector<Index> shape;
  Range data;
};

class RecordReader {
 public:
  explicit RecordReader(const InputFile& file) : cursor_(file, check_crc(file)) {}

  [[nodiscard]] bool is_done() const { return cursor_.left() == 0; }

  Record next() {
    if (cursor_.byte() != kFirstField) fail();
    Record record;
    for (const Index end = field_end(); is_before(end);) {
      const std::uint8_t key = cursor_.byte();
      if (key == kFirstField) {
        record.name = short_text();
      } else if (key == kSecondField) {
        read_tensor(record);
      } else if (key == kThirdField && !record.name.empty()) {
        throw InputError(cursor_.file().path(), brief(record.name) + " is a hash-table parameter",
                         "save the checkpoint without it");
      } else {
        fail();
      }
    }
    if (record.type.empty()) fail();
    return record;
  }

 private:
  [[noreturn]] void fail() const {
    throw InputError(
        cursor_.file().path(),
        fmt::format("is encrypted or damaged: it has no MindSpore record at offset {}",
                    cursor_.position() - 1),
        "if it has a key, load it in MindSpore and save it without; else copy it again");
  }

  void check(Index found, Index limit, const char* unit) const {
    if (found > limit) refuse_excess(cursor_.file().path(), "a record", limit, unit, kGetFileAgain);
  }

  Index varint() {
    Index value = 0;
    for (int shift = 0; shift < 63; shift += 7) {
      const std::uint8_t byte = cursor_.byte();
      value |= Index{byte & 0x7F} << shift;
      if (byte < 0x80) return value;
    }
    fail();
  }

  Index field_end() {
    const Index bytes = varint();
    if (bytes > cursor_.left()) cursor_.skip(bytes);  // Throws, since the file is cut short.
    return cursor_.position() + bytes;
  }

  bool is_before(Index end) {
    check(++fields_, limits::kPickleSteps, "fields in all");
    if (cursor_.position() > end) fail();
    return cursor_.position() < end;
  }

  std::string short_text() {
    const Index bytes = field_end() - cursor_.position();
    check(bytes, limits::kNameBytes, "bytes in a name");
    return cursor_.text(bytes);
  }

  void add_extent(Record& record) {
    record.shape.push_back(varint());
    check(std::ssize(record.shape), limits::kDimensions, "dimensions");
  }

  void read_tensor(Record& record) {
    for (const Index end = field_end(); is_before(end);) {
      const std::uint8_t key = cursor_.byte();
      if (key == kExtent) {
        add_extent(record);
      } else if (key == kFirstField) {
        for (const Index packed_end = field_end(); is_before(packed_end);) add_extent(record);
      } else if (key == kSecondField) {
        record.type = short_text();
      } else if (key == kThirdField) {
        record.data = cursor_.skip(varint());
      } else {
        fail();
      }
    }
  }

  ByteCursor cursor_;
  Index fields_ = 0;
};

FoundTensor begin_tensor(const Record& record, const Path& file) {
  const auto* type = std::ranges::find(kForeignTypes, record.type, &ForeignType::mindspore);
  if (type == kForeignTypes.end()) {
    throw InputError(file,
                     fmt::format("{} has the type {}, which cannot be read", brief(record.name),
                                 brief(record.type)),
                     "cast it in MindSpore, and save it again");
  }
  FoundTensor tensor{{record.name, type->dtype(), record.shape}};
  // Older releases of MindSpore give a scalar the shape [0].
  if (tensor.shape == std::vector<Index>{0} && !record.data.empty()) tensor.shape.clear();
  check_spec(tensor, file);
  return tensor;
}

void check_size(FoundTensor& tensor, const Path& file) {
  Index bytes = 0;
  for (const FileRun& run : tensor.runs) bytes += run.bytes;
  // Older releases store bfloat16 widened.
  if (tensor.dtype == kBF16 && bytes == 2 * tensor.bytes()) tensor.dtype = kF32;
  if (bytes == tensor.bytes()) return;
  throw InputError(
      file,
      fmt::format("is truncated or damaged: {} has {} bytes, and its shape calls for {}",
                  brief(tensor.name), bytes, tensor.bytes()),
      kGetFileAgain);
}

std::string varint_of(Index value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

// The start of a field, which `later` more bytes complete.
std::string field(char key, std::string_view start, Index later = 0) {
  return key + varint_of(std::ssize(start) + later) + std::string(start);
}

std::string record_start(const TensorSpec& tensor, Index bytes) {
  std::string inner;
  for (const Index extent : tensor.shape) inner += kExtent + varint_of(extent);
  inner += field(kSecondField, foreign_type_of(tensor.dtype).mindspore);
  inner += field(kThirdField, "", bytes);
  return field(kFirstField, field(kFirstField, tensor.name) + field(kSecondField, inner, bytes),
               bytes);
}

}  // namespace

std::vector<FoundTensor> read_mindspore_file(const InputFile& file) {
  std::vector<FoundTensor> tensors;
  Index name_bytes = 0;
  for (RecordReader reader(file); !reader.is_done();) {
    const Record record = reader.next();
    if (record.type == "str" || record.name == "random_op") continue;
    if (tensors.empty() || tensors.back().name != record.name) {
      tensors.push_back(begin_tensor(record, file.path()));
      name_bytes += std::ssize(record.name);
    }
    tensors.back().runs.push_back({record.data});
    if (std::ssize(tensors) > limits::kTensors)
      refuse_excess(file.path(), "the file", limits::kTensors, "tensors", kGetFileAgain);
    if (name_bytes > limits::kPickleTextBytes)
      refuse_excess(file.path(), "the file", limits::kPickleTextBytes, "bytes of names",
                    kGetFileAgain);
  }
  if (tensors.empty()) throw InputError(file.path(), "holds no tensors", kGetFileAgain);
  for (FoundTensor& tensor : tensors) check_size(tensor, file.path());
  return tensors;
}

bool mindspore_holds(const TensorSpec& tensor) {
  return tensor.bytes() > 0 && !foreign_type_of(tensor.dtype).mindspore.empty();
}

void write_mindspore_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                          const TensorFeed& feed, bool with_crc) {
  std::uint32_t crc = 0;
  const auto append = [&](std::span<const std::byte> bytes) {
    if (with_crc) crc = update_crc32(crc, bytes);
    file.append(bytes);
  };
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Index done = 0;
    feed(i, [&](std::span<const std::byte> bytes) {
      while (!bytes.empty()) {
        if (done % kSliceBytes == 0) {
          const std::string start =
              record_start(tensors[i], std::min(kSliceBytes, tensors[i].bytes() - done));
          append(std::as_bytes(std::span(start)));
        }
        const Index size = std::min(std::ssize(bytes), kSliceBytes - done % kSliceBytes);
        append(bytes.first(size));
        bytes = bytes.subspan(size);
        done += size;
      }
    });
  }
  if (with_crc) append_text(file, trailer_for(crc));
}

}  // namespace shardpress
