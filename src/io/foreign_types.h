#pragma once

#include <array>

#include "base/dtype.h"

namespace shardpress {

/// An element type's names in other frameworks' files. A name is empty where there is none.
struct ForeignType {
  std::string_view safetensors;
  std::string_view torch;
  /// The storage class in the module `torch`. Newer types have none, and use untyped storage.
  std::string_view torch_storage;
  /// NumPy's type code, as Paddle uses it.
  std::string_view numpy;
  std::string_view mindspore;

  [[nodiscard]] DType dtype() const { return dtype_named(safetensors).value(); }
};

constexpr std::array<ForeignType, 19> kForeignTypes{
    {{"F64", "float64", "DoubleStorage", "f8", "Float64"},
     {"F32", "float32", "FloatStorage", "f4", "Float32"},
     {"F16", "float16", "HalfStorage", "f2", "Float16"},
     {"BF16", "bfloat16", "BFloat16Storage", "u2", "BFloat16"},
     {"I64", "int64", "LongStorage", "i8", "Int64"},
     {"I32", "int32", "IntStorage", "i4", "Int32"},
     {"I16", "int16", "ShortStorage", "i2", "Int16"},
     {"I8", "int8", "CharStorage", "i1", "Int8"},
     {"U8", "uint8", "ByteStorage", "u1", "UInt8"},
     {"BOOL", "bool", "BoolStorage", "b1", "Bool"},
     {"C64", "complex64", "ComplexFloatStorage", "c8", ""},
     {"F8_E4M3", "float8_e4m3fn", "", "", ""},
     {"F8_E5M2", "float8_e5m2", "", "", ""},
     {"F8_E4M3FNUZ", "float8_e4m3fnuz", "", "", ""},
     {"F8_E5M2FNUZ", "float8_e5m2fnuz", "", "", ""},
     {"F8_E8M0", "float8_e8m0fnu", "", "", ""},
     {"U16", "uint16", "", "", "UInt16"},
     {"U32", "uint32", "", "u4", "UInt32"},
     {"U64", "uint64", "", "u8", "UInt64"}}};

/// The names of a type; all empty if no other framework has it.
[[nodiscard]] inline ForeignType foreign_type_of(DType dtype) {
  const auto* found = std::ranges::find(kForeignTypes, dtype.name, &ForeignType::safetensors);
  return found == kForeignTypes.end() ? ForeignType{} : *found;
}

}  // namespace shardpress
