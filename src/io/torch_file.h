#pragma once

// The files of `torch.save`.

#include <optional>

#include "io/tensor_file.h"

namespace shardpress {

/// By a file's first bytes: a zip archive, or the legacy container.
[[nodiscard]] bool is_torch_file(std::string_view start);

/// The names of nested dicts are joined by dots. Of a training checkpoint, it gives only the
/// model's tensors, and adds a note. Throws `InputError`.
[[nodiscard]] std::vector<FoundTensor> read_torch_file(const InputFile& file,
                                                       std::vector<std::string>& notes);

/// "float16". Nothing if a file cannot hold the type.
[[nodiscard]] std::optional<std::string_view> torch_type_name(DType dtype);

/// A state dict that `torch.load(weights_only=True)` accepts.
void write_torch_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                      const TensorFeed& feed);

}  // namespace shardpress
