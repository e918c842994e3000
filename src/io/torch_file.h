#pragma once

// The files of `torch.save`.

#include <optional>

#include "io/tensor_file.h"

namespace shardpress {

/// Whether a file's first bytes are those of a zip archive, or of PyTorch's legacy container.
[[nodiscard]] bool is_torch_file(std::string_view start);

/// The tensors of a file, with the keys of nested dicts joined by dots. A training checkpoint gives
/// only the model's tensors, and adds to `notes`. Throws `InputError`.
[[nodiscard]] std::vector<FoundTensor> read_torch_file(const InputFile& file,
                                                       std::vector<std::string>& notes);

/// PyTorch's name for a type, such as "float16"; nothing if its files cannot hold the type.
[[nodiscard]] std::optional<std::string_view> torch_type_name(DType dtype);

/// Writes a state dict that `torch.load(weights_only=True)` accepts.
void write_torch_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                      const TensorFeed& feed);

}  // namespace shardpress
