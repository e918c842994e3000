#pragma once

// What the readers and writers of files of tensors other than safetensors have in common.

#include <functional>
#include <string>
#include <vector>

#include "io/safetensors.h"

namespace shardpress {

constexpr const char* kGetFileAgain = "copy or download the file again";

/// Consecutive bytes of a file that hold part of a tensor.
struct FileRun {
  Range stored;
  /// Bytes of tensor data. If fewer than `stored`, each is stored as a Latin-1 character in UTF-8.
  Index bytes = stored.size();
};

struct FoundTensor : TensorSpec {
  /// The runs that, joined, hold the tensor's storage from its first element on.
  std::vector<FileRun> runs;
  /// Strides in elements; empty if the tensor is row-major.
  std::vector<Index> strides;
};

/// Whether a safetensors header can hold this name: it is UTF-8, and not the format's own key.
[[nodiscard]] bool can_name_tensor(std::string_view name);

/// Throws `InputError` if a tensor's name or shape is past a limit, or no tensor may have the name.
void check_spec(const TensorSpec& tensor, const Path& file);

using ByteSink = std::function<void(std::span<const std::byte>)>;
/// Gives the sink all the bytes of the tensor with this index, in order.
using TensorFeed = std::function<void(std::size_t, const ByteSink&)>;

inline void append_text(OutputFile& file, std::string_view text) {
  file.append(std::as_bytes(std::span(text)));
}

[[nodiscard]] std::string little_endian(std::uint64_t value, int bytes);
/// Extends a CRC-32 with these bytes, as zlib's `crc32` does.
[[nodiscard]] std::uint32_t update_crc32(std::uint32_t crc, std::span<const std::byte> bytes);

}  // namespace shardpress
