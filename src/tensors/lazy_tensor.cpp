#include "tensors/lazy_tensor.h"

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <deque>
#include <future>
#include <mutex>

#include "base/error.h"
#include "tensors/transpose_bytes.h"

namespace shardpress {
namespace {

constexpr Index kChunkBytes = Index{1} << 20;
constexpr Index kBandBytes = Index{32} << 20;
constexpr std::size_t kBandsKept = 2;

Index width_of(const LazyTensor& tensor) { return tensor.dtype.bits / 8; }

void copy_rows(const std::byte* from, Index from_step, std::byte* to, Index to_step, Index rows,
               Index bytes) {
  for (Index row = 0; row < rows; ++row)
    std::memcpy(to + row * to_step, from + row * from_step, bytes);
}

// Calls `visit(rows, first, step)` with runs of rows, whose wanted columns lie `step` bytes apart.
template <class Visit>
void read_columns(const LazyTensor& matrix, Range rows, Range columns, const Visit& visit) {
  // A read of its own for each row pays only if it skips this much.
  constexpr Index kWorthSkipping = 32 << 10;
  constexpr Index kLeastRows = 64;
  const Index width = width_of(matrix);
  const Index row_bytes = matrix.row_size() * width;
  const Index wanted = columns.size() * width;
  const bool skips = row_bytes - wanted >= kWorthSkipping;
  const Index step = skips ? wanted : row_bytes;
  for_each_piece(
      rows, std::clamp<Index>(4 * kChunkBytes / step, 1, std::max(kLeastRows, kChunkBytes / step)),
      [&](Range run) {
        Bytes bytes = skips ? Bytes() : matrix.read_rows(run);
        for (Index row = run.begin; skips && row < run.end; ++row) {
          const Bytes part = matrix.read(columns.shifted(row * matrix.row_size()));
          bytes.insert(bytes.end(), part.begin(), part.end());
        }
        visit(run, bytes.data() + (skips ? 0 : columns.begin * width), step);
      });
}

// Some columns of a matrix, as rows. All who wait for it help to make it.
class Band {
 public:
  /// `reused` is an earlier band's memory, since fresh pages cost as much as the work.
  Band(const std::shared_ptr<const LazyTensor>& matrix, Range columns, Bytes reused)
      : matrix_(matrix), columns_(columns), bytes_(std::move(reused)) {
    const auto size = static_cast<std::size_t>(columns.size() * matrix->rows() * width_of(*matrix));
    if (bytes_.size() < size) bytes_ = Bytes();
    if (bytes_.empty()) bytes_.resize(size);
    // Readers in several places of a matrix that itself transposes would push out its bands.
    const Index rows = ceil_div(matrix->rows(), matrix->transposes ? 1 : kSlices);
    for_each_piece({0, matrix->rows()}, round_up(rows, kTransposedTile), [&](Range slice) {
      // Whoever waits for it keeps the matrix alive meanwhile.
      slices_.emplace_back(std::async(
          std::launch::deferred, [this, source = matrix.get(), slice] { make(*source, slice); }));
    });
  }

  [[nodiscard]] bool is_orphan() const { return matrix_.expired(); }
  [[nodiscard]] bool holds(const std::shared_ptr<const LazyTensor>& matrix, Range columns) const {
    return matrix_.lock() == matrix && columns_ == columns;
  }
  [[nodiscard]] Bytes release_memory() { return std::move(bytes_); }

  [[nodiscard]] const std::byte* bytes() {
    for (std::size_t i = next_slice_++; i < slices_.size(); i = next_slice_++) slices_[i].wait();
    for (const std::shared_future<void>& slice : slices_) slice.get();
    return bytes_.data();
  }

 private:
  static constexpr Index kSlices = 8;

  void make(const LazyTensor& matrix, Range slice) {
    const Index width = width_of(matrix);
    read_columns(matrix, slice, columns_, [&](Range rows, const std::byte* first, Index step) {
      transpose_bytes(first, step, &bytes_[rows.begin * width], matrix.rows() * width, rows.size(),
                      columns_.size(), width);
    });
  }

  std::weak_ptr<const LazyTensor> matrix_;
  Range columns_;
  Bytes bytes_;
  std::vector<std::shared_future<void>> slices_;
  std::atomic<std::size_t> next_slice_ = 0;
};

// A band takes a pass over its whole matrix, and serves many reads.
std::shared_ptr<Band> band_of(const std::shared_ptr<const LazyTensor>& matrix, Range columns) {
  static std::mutex mutex;
  // Making a band of a matrix that itself transposes must not push that band out.
  static std::array<std::deque<std::shared_ptr<Band>>, 2> levels;
  std::deque<std::shared_ptr<Band>>& bands = levels.at(matrix->transposes ? 1 : 0);
  const std::scoped_lock lock(mutex);
  std::erase_if(bands, std::mem_fn(&Band::is_orphan));
  for (const std::shared_ptr<Band>& band : bands) {
    if (band->holds(matrix, columns)) return band;
  }
  Bytes reused;
  if (bands.size() == kBandsKept) {
    if (bands.front().use_count() == 1) {
      // Its last reader's reads come before our writes.
      std::atomic_thread_fence(std::memory_order_acquire);
      reused = bands.front()->release_memory();
    }
    bands.pop_front();
  }
  return bands.emplace_back(std::make_shared<Band>(matrix, columns, std::move(reused)));
}

LazyTensor transposed_in_bands(const LazyTensor& matrix, Index bands) {
  if (matrix.turned) return *matrix.turned;
  const Index height = matrix.rows();
  const Index columns = matrix.row_size();
  const Index width = width_of(matrix);
  const Index per_band = ceil_div(columns, bands);
  LazyTensor result = matrix.derived(
      matrix.dtype, {columns, height},
      [=, source = std::make_shared<const LazyTensor>(matrix)](Range range) {
        Bytes bytes;
        bytes.reserve(range.size() * width);
        for (Index first = range.begin / height / per_band * per_band; first * height < range.end;
             first += per_band) {
          const Range held{first, std::min(first + per_band, columns)};
          const std::shared_ptr<Band> band = band_of(source, held);
          const std::byte* const made = band->bytes();
          const Range part =
              range.overlap(held.scaled(height)).shifted(-first * height).scaled(width);
          bytes.insert(bytes.end(), made + part.begin, made + part.end);
        }
        return bytes;
      });
  result.transposes = true;
  result.set_turned(matrix);
  return result;
}

// The parts' cheap transposes; empty unless every part has one.
std::vector<LazyTensor> transposes_of(const std::vector<LazyTensor>& parts) {
  std::vector<LazyTensor> all;
  for (const LazyTensor& part : parts) {
    if (!part.turned) return {};
    all.push_back(*part.turned);
  }
  return all;
}

// Checks that the parts fit together, and returns a tensor of their joined shape with `reader`.
LazyTensor joined(const std::vector<LazyTensor>& parts, std::size_t axis,
                  LazyTensor::Reader reader) {
  LazyTensor whole =
      parts.front().derived(parts.front().dtype, parts.front().shape, std::move(reader));
  Index extent = 0;
  for (const LazyTensor& part : parts) {
    if (axis < part.shape.size() && axis < whole.shape.size()) whole.shape[axis] = part.shape[axis];
    if (part.dtype != whole.dtype || part.shape != whole.shape || axis >= part.shape.size()) {
      throw InputError(part.file,
                       fmt::format("has a tensor of {} {}, which must be joined to one of {} {}",
                                   part.dtype.name, format_shape(part.shape), whole.dtype.name,
                                   format_shape(parts.front().shape)),
                       "use files that belong to one model, and give them one type with --dtype");
    }
    extent += part.shape[axis];
    whole.transposes |= part.transposes;
  }
  whole.shape[axis] = extent;
  return whole;
}

}  // namespace

LazyTensor::LazyTensor(DType type, std::vector<Index> extents, Path origin, Reader reader)
    : dtype(type),
      shape(std::move(extents)),
      file(std::move(origin)),
      reader_(std::make_shared<const Reader>(std::move(reader))) {}

void LazyTensor::set_turned(LazyTensor transpose) {
  transpose.turned.reset();
  turned = std::make_shared<const LazyTensor>(std::move(transpose));
}

Index LazyTensor::row_size() const {
  Index size = 1;
  for (std::size_t i = 1; i < shape.size(); ++i) size *= shape[i];
  return size;
}

std::vector<float> LazyTensor::float_rows(Range range) const {
  return widen(read_rows(range), float_type_of(dtype).value());
}

LazyTensor LazyTensor::derived(DType type, std::vector<Index> extents, Reader reader) const {
  LazyTensor result(type, std::move(extents), file, std::move(reader));
  result.transposes = transposes;
  return result;
}

LazyTensor LazyTensor::derived_by_rows(DType type, std::vector<Index> extents, Index row_step,
                                       std::function<Bytes(Range)> make) const {
  const LazyTensor like(type, extents, {}, nullptr);
  LazyTensor result =
      derived(type, std::move(extents),
              [make = std::move(make), row_step, size = like.row_size(), count = like.rows(),
               width = width_of(like)](Range range) {
                const Range rows{range.begin / size / row_step * row_step,
                                 std::min(round_up(ceil_div(range.end, size), row_step), count)};
                Bytes bytes = make(rows);
                const Range wanted = range.shifted(-rows.begin * size).scaled(width);
                if (wanted.size() == std::ssize(bytes)) return bytes;
                return Bytes(bytes.begin() + wanted.begin, bytes.begin() + wanted.end);
              });
  result.step = std::max<Index>(row_step * like.row_size(), 1);
  return result;
}

LazyTensor reshaped(LazyTensor tensor, std::vector<Index> shape) {
  if (shape != tensor.shape) tensor.turned.reset();
  tensor.shape = std::move(shape);
  return tensor;
}

LazyTensor retyped(LazyTensor tensor, DType dtype) {
  tensor.turned.reset();
  tensor.dtype = dtype;
  return tensor;
}

LazyTensor rows_of(const LazyTensor& tensor, Range rows) {
  if (rows == Range{0, tensor.rows()}) return tensor;
  std::vector<Index> shape = tensor.shape;
  shape.at(0) = rows.size();
  LazyTensor result = tensor.derived(tensor.dtype, shape,
                                     [tensor, start = rows.begin * tensor.row_size()](Range range) {
                                       return tensor.read(range.shifted(start));
                                     });
  if (tensor.turned && !rows.empty()) result.set_turned(columns_of(*tensor.turned, rows));
  return result;
}

LazyTensor columns_of(const LazyTensor& matrix, Range columns) {
  if (columns == Range{0, matrix.row_size()}) return matrix;
  return matrix.derived_by_rows(
      matrix.dtype, {matrix.rows(), columns.size()}, 1, [matrix, columns](Range rows) {
        const Index row_bytes = columns.size() * width_of(matrix);
        Bytes bytes(rows.size() * row_bytes);
        read_columns(matrix, rows, columns, [&](Range run, const std::byte* first, Index step) {
          copy_rows(first, step, &bytes[(run.begin - rows.begin) * row_bytes], row_bytes,
                    run.size(), row_bytes);
        });
        return bytes;
      });
}

LazyTensor stack_rows(std::vector<LazyTensor> parts) {
  if (parts.size() == 1) return parts.front();
  const auto shared = std::make_shared<const std::vector<LazyTensor>>(std::move(parts));
  LazyTensor result = joined(*shared, 0, [shared](Range range) {
    Bytes bytes;
    for (const LazyTensor& part : *shared) {
      Bytes own = part.read(range.overlap({0, part.elements()}));
      if (bytes.empty()) std::swap(bytes, own);
      bytes.insert(bytes.end(), own.begin(), own.end());
      range = range.shifted(-part.elements());
    }
    return bytes;
  });
  if (const std::vector turned = transposes_of(*shared); !turned.empty())
    result.set_turned(join_columns(turned));
  return result;
}

LazyTensor join_columns(std::vector<LazyTensor> parts) {
  if (parts.size() == 1) return parts.front();
  const LazyTensor whole = joined(parts, 1, nullptr);
  // Joining the transposes spares each read a band of every part.
  if (const std::vector turned = transposes_of(parts); !turned.empty())
    return transposed(stack_rows(turned));
  return whole.derived_by_rows(
      whole.dtype, whole.shape, 1,
      [parts = std::move(parts), row_bytes = whole.row_size() * width_of(whole)](Range rows) {
        Bytes bytes(rows.size() * row_bytes);
        Index offset = 0;
        for (const LazyTensor& part : parts) {
          const Index own = part.row_size() * width_of(part);
          if (own > 0)
            copy_rows(part.read_rows(rows).data(), own, &bytes[offset], row_bytes, rows.size(),
                      own);
          offset += own;
        }
        return bytes;
      });
}

LazyTensor transposed(const LazyTensor& matrix) {
  return transposed_in_bands(matrix, std::max<Index>(ceil_div(matrix.bytes(), kBandBytes), 1));
}

LazyTensor transposed_whole(const LazyTensor& matrix) { return transposed_in_bands(matrix, 1); }

LazyTensor even_rows_first(const LazyTensor& tensor, Index period) {
  return tensor.derived_by_rows(
      tensor.dtype, tensor.shape, 1, [tensor, half = period / 2](Range rows) {
        const Index row_bytes = tensor.row_size() * width_of(tensor);
        Bytes bytes(rows.size() * row_bytes);
        for (Index row = rows.begin; row < rows.end;) {
          const Index count = std::min(rows.end, (row / half + 1) * half) - row;
          const Index first = row / (2 * half) * 2 * half + row % half * 2 + row / half % 2;
          copy_rows(tensor.read_rows({first, first + 2 * count - 1}).data(), 2 * row_bytes,
                    &bytes[(row - rows.begin) * row_bytes], row_bytes, count, row_bytes);
          row += count;
        }
        return bytes;
      });
}

LazyTensor cast(const LazyTensor& tensor, FloatType type, const std::string& name) {
  if (tensor.dtype == dtype_of(type)) return tensor;
  LazyTensor result = tensor.derived(dtype_of(type), tensor.shape, [=](Range range) {
    return narrow_checked(widen(tensor.read(range), float_type_of(tensor.dtype).value()), type,
                          tensor.file, name);
  });
  if (tensor.turned) result.set_turned(cast(*tensor.turned, type, name));
  return result;
}

LazyTensor filled(FloatType type, std::vector<Index> shape, float value) {
  return {dtype_of(type), std::move(shape), {}, [=](Range range) {
            return narrow(std::vector(range.size(), value), type);
          }};
}

LazyTensor holding(DType dtype, std::vector<Index> shape, Bytes bytes) {
  return {
      dtype, std::move(shape), {}, [width = dtype.bits / 8, bytes = std::move(bytes)](Range range) {
        return Bytes(bytes.begin() + range.begin * width, bytes.begin() + range.end * width);
      }};
}

Bytes narrow_checked(std::span<const float> values, FloatType type, const Path& file,
                     const std::string& name) {
  Bytes bytes = narrow(values, type);
  if (all_finite(bytes, type)) return bytes;
  const std::vector<float> written = widen(bytes, type);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (is_finite(written[i]) || !is_finite(values[i])) continue;
    throw InputError(file,
                     fmt::format("tensor '{}' holds {}, which is too large for {}", name, values[i],
                                 torch_name(type)),
                     "choose a wider type with --dtype");
  }
  return bytes;
}

}  // namespace shardpress
