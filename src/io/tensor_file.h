#pragma once

// What the readers and writers of files of tensors other than safetensors have in common.

#include <functional>
#include <string>
#include <vector>

#include "io/safetensors.h"

namespace shardpress {

constexpr const char* kGetFileAgain = "copy or download the file again";

/// A run of a file.
struct FileRun {
  Range stored;
  /// How many bytes it stands for. If fewer, they are stored as the UTF-8 of Latin-1 characters.
  Index bytes = stored.size();
};

struct FoundTensor : TensorSpec {
  /// Joined, they hold its storage from its first element on.
  std::vector<FileRun> runs;
  /// In elements. Empty if it is row-major.
  std::vector<Index> strides;
};

/// Whether a safetensors header can hold it: it is UTF-8, and not the format's own key.
[[nodiscard]] bool can_name_tensor(std::string_view name);

/// Throws `InputError` if its name or shape is past a limit, or no tensor can have the name.
void check_spec(const TensorSpec& tensor, const Path& file);

using ByteSink = std::function<void(std::span<const std::byte>)>;
/// Gives the sink all the bytes of the tensor with this index, in order.
using TensorFeed = std::function<void(std::size_t, const ByteSink&)>;

inline void append_text(OutputFile& file, std::string_view text) {
  file.append(std::as_bytes(std::span(text)));
}

[[nodiscard]] std::string little_endian(std::uint64_t value, int bytes);
/// zlib's.
[[nodiscard]] std::uint32_t update_crc32(std::uint32_t crc, std::span<const std::byte> bytes);

}  // namespace shardpress
