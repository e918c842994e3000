#pragma once

// MindSpore's .ckpt: a run of protobuf records, one for each tensor or each 512 MiB of one.

#include "io/tensor_file.h"

namespace shardpress {

/// The tensors of a .ckpt file, without its strings and random state. A file that ends with a CRC
/// is read in full to check it. Throws `InputError`.
[[nodiscard]] std::vector<FoundTensor> read_mindspore_file(const InputFile& file);

/// Whether a .ckpt can hold a tensor. MindSpore has no FP8, and reads an empty one as a scalar.
[[nodiscard]] bool mindspore_holds(const TensorSpec& tensor);
void write_mindspore_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                          const TensorFeed& feed, bool with_crc);

}  // namespace shardpress
