#pragma once

#include <memory>
#include <string>

#include "base/file.h"

namespace shardpress {

/// A text file from start to end, as if it were saved in plain UTF-8: gzip is unpacked, UTF-16 and
/// UTF-32 are recoded if they have a byte-order mark, and that mark is left out.
class DecodedFile {
 public:
  explicit DecodedFile(const InputFile& file);
  ~DecodedFile();

  /// Under a megabyte, which may end within a character; empty at the end. Throws `InputError`.
  [[nodiscard]] std::string next_block();

 private:
  class Unpacker;
  class Recoder;

  [[nodiscard]] std::string read_block();

  const InputFile& file_;
  Index offset_ = 0;
  bool has_begun_ = false;
  std::unique_ptr<Unpacker> unpacker_;
  std::unique_ptr<Recoder> recoder_;
};

}  // namespace shardpress
