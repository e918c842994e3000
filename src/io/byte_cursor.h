#pragma once

#include <string>

#include "base/file.h"

namespace shardpress {

/// Reads a part of a file from its start. Going past its end throws an `InputError`.
class ByteCursor {
 public:
  ByteCursor(const InputFile& file, Range part);

  [[nodiscard]] const InputFile& file() const { return file_; }
  [[nodiscard]] Index position() const { return rest_.begin; }
  [[nodiscard]] Index left() const { return rest_.size(); }

  [[nodiscard]] std::uint8_t byte();
  /// Reads a little-endian integer of up to 8 bytes. Only one of 8 bytes can be negative.
  [[nodiscard]] Index integer(int bytes);
  [[nodiscard]] std::string text(Index bytes);
  /// Moves past `bytes` bytes without reading them, and returns their place in the file.
  Range skip(Index bytes);

 private:
  const InputFile& file_;
  Range rest_;
  std::string buffer_;
  Index buffer_start_ = 0;
};

}  // namespace shardpress
