#pragma once

// Weights in GGUF's blocks, among other tensors. Such a weight is a matrix of bytes whose name ends
// in its type, as in "q_proj.weight_Q4_K".

#include <string>

#include "quant/quantized_matrix.h"
#include "tensors/lazy_tensor.h"

namespace shardpress {

[[nodiscard]] std::string blocks_name(const std::string& weight, const BlockCodec& codec);
/// Null unless `blocks_name` gave the name.
[[nodiscard]] const BlockCodec* codec_in_name(std::string_view name);

/// `bytes` are whole rows.
[[nodiscard]] QuantizedMatrix unpack_blocks(const BlockCodec& codec,
                                            std::span<const std::byte> bytes, Index columns);
/// A matrix of blocks as float32.
[[nodiscard]] LazyTensor decoded_blocks(const BlockCodec& codec, const LazyTensor& matrix);

}  // namespace shardpress
