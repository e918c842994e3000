#pragma once

// MindSpore's .ckpt: a run of protobuf records, one for each tensor or each 512 MiB of one.

#include "io/tensor_file.h"

namespace shardpress {

/// Leaves out strings and the random state. If the file ends with a CRC, it reads all of it to
/// check that. Throws `InputError`.
[[nodiscard]] std::vector<FoundTensor> read_mindspore_file(const InputFile& file);

/// It has no FP8, and would take an empty tensor for a scalar.
[[nodiscard]] bool mindspore_holds(const TensorSpec& tensor);
void write_mindspore_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                          const TensorFeed& feed, bool with_crc);

}  // namespace shardpress
