#pragma once

#include <memory>
#include <string>

#include "base/file.h"

struct z_stream_s;
struct ZSTD_DCtx_s;

namespace shardpress {

/// A text file from start to end, as if it were saved in plain UTF-8: gzip and Zstandard are
/// unpacked, UTF-16 and UTF-32 are recoded, and a byte-order mark is left out. Only that mark
/// selects an encoding.
class DecodedFile {
 public:
  explicit DecodedFile(const InputFile& file);

  /// The next text, under a megabyte, which may end within a character; empty at the end of the
  /// file. Throws `InputError`.
  [[nodiscard]] std::string next_block();

 private:
  [[nodiscard]] std::string read_block();
  [[nodiscard]] std::string inflate_block();
  [[nodiscard]] std::string unpack_zstd_block();
  [[nodiscard]] std::string unpack_block();
  [[nodiscard]] std::string recode(std::string_view block);

  const InputFile& file_;
  Index offset_ = 0;
  /// The state of the library that unpacks the file, if any, and its current input.
  std::unique_ptr<z_stream_s, void (*)(z_stream_s*)> gzip_{nullptr, nullptr};
  std::unique_ptr<ZSTD_DCtx_s, std::size_t (*)(ZSTD_DCtx_s*)> zstd_{nullptr, nullptr};
  std::string packed_;
  std::size_t zstd_position_ = 0;
  bool is_within_frame_ = false;
  const char* encoding_ = nullptr;
  /// iconv's state, and the start of a character that the next block completes.
  std::unique_ptr<void, int (*)(void*)> converter_{nullptr, nullptr};
  std::string pending_;
  Index line_ = 1;
};

}  // namespace shardpress
