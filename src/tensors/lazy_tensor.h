#pragma once

// Tensors that are cut, joined and transposed only as they are read. Layouts are made of these.

#include <functional>
#include <memory>
#include <vector>

#include "io/safetensors.h"

namespace shardpress {

/// Cheap to copy. Several threads may read at once. A *row* is an index of the first dimension.
struct LazyTensor {
  using Reader = std::function<Bytes(Range elements)>;

  LazyTensor(DType type, std::vector<Index> extents, Path origin, Reader reader);

  DType dtype;
  std::vector<Index> shape;
  /// The file that errors name.
  Path file;
  /// Reads that start at multiples of this many elements waste nothing.
  Index step = 1;
  /// If set, the runs of elements in which it is cheapest to read, in place of `step`.
  std::shared_ptr<const std::vector<Range>> pieces;
  /// Whether reading it keeps up to `kTransposingBytes`.
  bool transposes = false;
  /// Set if its transpose is cheaper to read than it is. Transposing twice would take very long.
  std::shared_ptr<const LazyTensor> turned;

  void set_turned(LazyTensor transpose);

  [[nodiscard]] Index rows() const { return shape.empty() ? 1 : shape.front(); }
  [[nodiscard]] Index row_size() const;
  [[nodiscard]] Index elements() const { return rows() * row_size(); }
  [[nodiscard]] Index bytes() const { return elements() * dtype.bits / 8; }

  [[nodiscard]] Bytes read(Range range) const {
    return range.empty() ? Bytes() : (*reader_)(range);
  }
  [[nodiscard]] Bytes read_rows(Range range) const { return read(range.scaled(row_size())); }
  /// Requires one of the float types.
  [[nodiscard]] std::vector<float> float_rows(Range range) const;

  /// A tensor that `reader` makes from this one, whose file and `transposes` it inherits.
  [[nodiscard]] LazyTensor derived(DType type, std::vector<Index> extents, Reader reader) const;
  /// `derived`, where `make` gives whole rows, from a multiple of `row_step` to another or the end.
  [[nodiscard]] LazyTensor derived_by_rows(DType type, std::vector<Index> extents, Index row_step,
                                           std::function<Bytes(Range rows)> make) const;

 private:
  std::shared_ptr<const Reader> reader_;
};

/// What all transposed tensors of a process may keep together, to read their sources less often.
constexpr Index kTransposingBytes = 180'000'000;

/// `reshaped` and `retyped` reinterpret the bytes, and change none.
[[nodiscard]] LazyTensor reshaped(LazyTensor tensor, std::vector<Index> shape);
[[nodiscard]] LazyTensor retyped(LazyTensor tensor, DType dtype);

[[nodiscard]] LazyTensor rows_of(const LazyTensor& tensor, Range rows);
[[nodiscard]] LazyTensor columns_of(const LazyTensor& matrix, Range columns);
/// Concatenation throws `InputError` if the parts differ in type, or in the other dimension.
[[nodiscard]] LazyTensor stack_rows(std::vector<LazyTensor> parts);
[[nodiscard]] LazyTensor join_columns(std::vector<LazyTensor> parts);
[[nodiscard]] LazyTensor transposed(const LazyTensor& matrix);
/// `transposed`, in a single pass over the matrix, which is then held whole. Reading such tensors
/// in turn keeps up to `kTransposedAtOnce` of them.
[[nodiscard]] LazyTensor transposed_whole(const LazyTensor& matrix);
constexpr Index kTransposedAtOnce = 3;
/// De-interleaves each run of `period` rows. The period must be even, and divide the rows.
[[nodiscard]] LazyTensor even_rows_first(const LazyTensor& tensor, Index period);

/// A float tensor in another float type. Reading throws an `InputError` that names it if a value
/// overflows.
[[nodiscard]] LazyTensor cast(const LazyTensor& tensor, FloatType type, const std::string& name);
/// `narrow`, but throws an `InputError` that names the tensor if a finite value overflows.
[[nodiscard]] Bytes narrow_checked(std::span<const float> values, FloatType type, const Path& file,
                                   const std::string& name);
[[nodiscard]] LazyTensor filled(FloatType type, std::vector<Index> shape, float value);
[[nodiscard]] LazyTensor holding(DType dtype, std::vector<Index> shape, Bytes bytes);

}  // namespace shardpress
