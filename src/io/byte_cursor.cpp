#include "io/byte_cursor.h"

#include <fmt/format.h>

#include "base/error.h"
#include "io/tensor_file.h"

namespace shardpress {

ByteCursor::ByteCursor(const InputFile& file, Range part) : file_(file), rest_{0, file.size()} {
  skip(part.begin);
  rest_ = skip(part.size());
}

Range ByteCursor::skip(Index bytes) {
  if (bytes < 0 || bytes > left()) {
    throw InputError(file_.path(),
                     fmt::format("is truncated or damaged: it calls for {} bytes at offset {}, and "
                                 "has {}",
                                 static_cast<std::uint64_t>(bytes), position(), left()),
                     kGetFileAgain);
  }
  rest_.begin += bytes;
  return {rest_.begin - bytes, rest_.begin};
}

std::uint8_t ByteCursor::byte() {
  constexpr Index kBufferBytes = 16 << 10;
  const Index at = skip(1).begin;
  if (at >= buffer_start_ + std::ssize(buffer_)) {
    buffer_start_ = at;
    buffer_.resize(std::min(kBufferBytes, rest_.end - at));
    file_.read(at, std::as_writable_bytes(std::span(buffer_)));
  }
  return buffer_[at - buffer_start_];
}

Index ByteCursor::integer(int bytes) {
  std::uint64_t value = 0;
  for (int i = 0; i < bytes; ++i) value |= std::uint64_t{byte()} << (8 * i);
  return static_cast<Index>(value);
}

std::string ByteCursor::text(Index bytes) {
  const Range wanted = skip(bytes);
  if (wanted.end <= buffer_start_ + std::ssize(buffer_))
    return buffer_.substr(wanted.begin - buffer_start_, bytes);
  return file_.read_text(wanted);
}

}  // namespace shardpress
