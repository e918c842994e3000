#pragma once

// The sparse formats of compressed-tensors 0.14 and earlier. They replace a module's weight with a
// bit for each element, lowest bit first and each row padded to a byte, and the values whose bit is
// set, in order.

#include <optional>
#include <string>
#include <vector>

#include "tensors/checkpoint.h"

namespace shardpress {

enum class BitmaskFormat {
  /// Stores the values that are not zero, and how many come before each row.
  kUnstructured,
  /// Stores exactly two values of every four columns.
  kTwoOfFour,
};

/// "sparse-bitmask" or "sparse-24-bitmask".
[[nodiscard]] std::string_view name_of(BitmaskFormat format);
[[nodiscard]] std::optional<BitmaskFormat> bitmask_format_named(std::string_view name);

/// Whether a matrix of this type can be masked: the float types, E4M3 and 8-bit integers.
[[nodiscard]] bool is_maskable(DType dtype);

/// Some rows of a matrix, masked.
struct MaskedRows {
  Bytes values;
  Bytes mask;
  /// The number of values of each row.
  std::vector<Index> counts;
  /// Elements that are zero, of either sign.
  Index zeros = 0;
  /// The first element of the first four columns that hold more than two values other than zero.
  /// 2:4 cannot express those, so the rest is then meaningless.
  std::optional<Index> crowded;
};

struct BitmaskLayout {
  BitmaskFormat format;
  std::string module;
  DType dtype;
  Index rows;
  Index columns;

  /// The format that a module's tensors suggest, for a file without a config.
  [[nodiscard]] static std::optional<BitmaskFormat> guess(const Checkpoint& source,
                                                          const std::string& module);
  /// The layout in which a checkpoint holds the module. Throws `InputError` if it does not.
  [[nodiscard]] static BitmaskLayout find(const Checkpoint& source, BitmaskFormat format,
                                          const std::string& module);

  [[nodiscard]] TensorSpec weight() const { return {module + ".weight", dtype, {rows, columns}}; }
  /// `count` is the number of values stored; 2:4 disregards it.
  [[nodiscard]] TensorSpec values(Index count) const;
  [[nodiscard]] TensorSpec mask() const;
  [[nodiscard]] TensorSpec shape() const;
  /// The tensor of where each row's values start, which 2:4 lacks.
  [[nodiscard]] std::optional<TensorSpec> row_offsets() const;
  [[nodiscard]] std::vector<std::string> tensor_names() const;

  /// Masks whole rows. Where four columns of 2:4 have fewer than two values, the first zeros are
  /// stored too.
  [[nodiscard]] MaskedRows encode(std::span<const std::byte> dense) const;
  /// A range of the dense weight's bytes. Throws `InputError` if mask and values disagree.
  [[nodiscard]] Bytes decode(const Checkpoint& source, Range bytes) const;
};

}  // namespace shardpress
