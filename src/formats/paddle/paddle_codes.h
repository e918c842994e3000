#pragma once

// The numbers and the byte order of Paddle's quantized weights. Floats are [outputs, inputs] here.

#include <string>

#include "tensors/lazy_tensor.h"

namespace shardpress {

enum class PaddleType : std::uint8_t { kFloat, kInt8, kInt4, kFp8, kW4A8 };

/// Paddle's integer byte orders need rows and columns in multiples of these steps.
constexpr Index kPaddleRowStep = 16;
constexpr Index kPaddleColumnStep = 64;

struct PaddleCodes {
  /// The codes, as I8. Integers are in the order of SM75 to SM90, as [outputs, inputs] or half as
  /// many rows.
  LazyTensor codes;
  /// A scale for each output in the weight's type, or for each block of FP8 in float32.
  LazyTensor scales;
};

/// Quantizes as Paddle's CPU operator or FastDeploy's block FP8 does. Reading throws an
/// `InputError` that names the tensor if a weight is not finite.
[[nodiscard]] PaddleCodes quantize_for_paddle(const LazyTensor& weight, PaddleType type,
                                              const std::string& name);
[[nodiscard]] LazyTensor decode_paddle(const PaddleCodes& stored, PaddleType type,
                                       FloatType decoded);

/// Reorders codes from [inputs / 2, outputs], with the even input in the low half of a byte.
[[nodiscard]] LazyTensor repack_w4a8(const LazyTensor& codes);

}  // namespace shardpress
