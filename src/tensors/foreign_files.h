#pragma once

// Files of weights other than safetensors: PyTorch's, Paddle's and MindSpore's.

#include <mutex>
#include <optional>

#include "tensors/lazy_tensor.h"

namespace shardpress {

/// Keeps only one file open, because a checkpoint can have more than a process may open.
class LastOpenFile {
 public:
  [[nodiscard]] std::shared_ptr<const InputFile> open(const Path& path);

 private:
  std::mutex mutex_;
  std::shared_ptr<const InputFile> file_;
};

using NamedTensors = std::vector<std::pair<std::string, LazyTensor>>;

/// The file's tensors; nothing if it is to be taken for safetensors. Throws `InputError`.
[[nodiscard]] std::optional<NamedTensors> read_foreign_file(
    const InputFile& file, const std::shared_ptr<LastOpenFile>& files,
    std::vector<std::string>& notes);

}  // namespace shardpress
