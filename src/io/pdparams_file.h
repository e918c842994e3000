#pragma once

// The files of `paddle.save`: one pickle of NumPy arrays. NumPy has no bfloat16, so U16 stands for
// it.

#include "io/tensor_file.h"

namespace shardpress {

/// The tensors of a .pdparams file. Throws `InputError`.
[[nodiscard]] std::vector<FoundTensor> read_pdparams_file(const InputFile& file);

[[nodiscard]] bool pdparams_holds(DType dtype);
void write_pdparams_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                         const TensorFeed& feed);

}  // namespace shardpress
