#pragma once

#include <array>

#include "base/dtype.h"

namespace shardpress {

struct TorchType {
  std::string_view safetensors;
  std::string_view name;
  /// The storage class in the module `torch`. Newer types have none, and use untyped storage.
  std::string_view storage;
};

constexpr std::array<TorchType, 19> kTorchTypes{{{"F64", "float64", "DoubleStorage"},
                                                 {"F32", "float32", "FloatStorage"},
                                                 {"F16", "float16", "HalfStorage"},
                                                 {"BF16", "bfloat16", "BFloat16Storage"},
                                                 {"I64", "int64", "LongStorage"},
                                                 {"I32", "int32", "IntStorage"},
                                                 {"I16", "int16", "ShortStorage"},
                                                 {"I8", "int8", "CharStorage"},
                                                 {"U8", "uint8", "ByteStorage"},
                                                 {"BOOL", "bool", "BoolStorage"},
                                                 {"C64", "complex64", "ComplexFloatStorage"},
                                                 {"F8_E4M3", "float8_e4m3fn", ""},
                                                 {"F8_E5M2", "float8_e5m2", ""},
                                                 {"F8_E4M3FNUZ", "float8_e4m3fnuz", ""},
                                                 {"F8_E5M2FNUZ", "float8_e5m2fnuz", ""},
                                                 {"F8_E8M0", "float8_e8m0fnu", ""},
                                                 {"U16", "uint16", ""},
                                                 {"U32", "uint32", ""},
                                                 {"U64", "uint64", ""}}};

/// The strides of a row-major tensor, as PyTorch gives them.
[[nodiscard]] inline std::vector<Index> row_major_strides(const std::vector<Index>& shape) {
  std::vector<Index> strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i)
    strides[i - 2] = strides[i - 1] * std::max<Index>(shape[i - 1], 1);
  return strides;
}

}  // namespace shardpress
