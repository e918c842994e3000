// The reading half of `QuantizedLayout`.

#include <fmt/format.h>

#include "base/remedies.h"
#include "formats/compressed_tensors/quantized_layout.h"
#include "formats/gguf/blocks.h"
#include "quant/packing.h"

namespace shardpress {
namespace {

std::vector<std::uint8_t> load_codes(const Checkpoint& source, const SourceTensor& tensor,
                                     Range rows, Index columns, std::optional<Packing> packing) {
  if (!packing) return source.read_as<std::uint8_t>(tensor, rows.scaled(columns));
  const Index width = packing->words(columns);
  const auto words = source.read_as<std::uint32_t>(tensor, rows.scaled(width));
  std::vector<std::uint8_t> codes(rows.size() * columns);
  for (Index row = 0; row < rows.size(); ++row) {
    const auto word_at = [&](Index index) { return words[row * width + index]; };
    for (Index column = 0; column < columns; ++column) {
      codes[row * columns + column] = packing->code(column, word_at);
    }
  }
  return codes;
}

std::vector<std::uint8_t> load_row_pairs(const Checkpoint& source, const SourceTensor& tensor,
                                         Range rows, Index columns) {
  const Range pairs{rows.begin / 2, ceil_div(rows.end, 2)};
  const auto bytes = source.read_as<std::uint8_t>(tensor, pairs.scaled(columns));
  std::vector<std::uint8_t> codes;
  codes.reserve(rows.size() * columns);
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (const std::uint8_t byte :
         std::span(bytes).subspan((row / 2 - pairs.begin) * columns, columns)) {
      const int nibble = row % 2 == 0 ? byte & 15 : byte >> 4;
      codes.push_back(static_cast<std::uint8_t>((nibble ^ 8) - 8));
    }
  }
  return codes;
}

std::vector<float> load_scales(const Checkpoint& source, const SourceTensor& tensor, Range range) {
  if (float_type_of(tensor.dtype)) return source.read_floats(tensor, range);
  std::vector<float> scales;
  for (const std::uint8_t byte : source.read_as<std::uint8_t>(tensor, range)) {
    scales.push_back(tensor.dtype == kF8E4M3 ? e4m3_to_float(byte) : e8m0_to_float(byte));
  }
  return scales;
}

void load_zero_points(const Checkpoint& source, const SourceTensor& tensor, Range rows,
                      QuantizedMatrix& matrix) {
  const Packing packing = Packing::of(matrix.format.grid);
  const Index groups = matrix.groups();
  const Range range{rows.begin * packing.bits / 32, packing.words(rows.end)};
  const auto words = source.read_as<std::uint32_t>(tensor, range.scaled(groups));
  for (Index i = 0; i < std::ssize(matrix.affines); ++i) {
    const auto word_at = [&](Index word) {
      return words[(word - range.begin) * groups + i % groups];
    };
    matrix.affines[i].zero_point =
        matrix.format.grid.from_byte(packing.code(rows.begin + i / groups, word_at));
  }
}

// Each column's group; empty if the groups are contiguous, which an index of -1 says.
std::vector<std::int32_t> load_group_indices(const Checkpoint& source, const SourceTensor& tensor,
                                             const QuantizedMatrix& matrix) {
  auto indices = source.read_as<std::int32_t>(tensor, {0, matrix.columns});
  if (std::ranges::count(indices, -1) > 0) return {};
  for (const std::int32_t index : indices) {
    if (index >= 0 && index < matrix.groups()) continue;
    throw InputError(tensor.file,
                     fmt::format("tensor '{}' names group {}, and there are {}", tensor.name, index,
                                 matrix.groups()),
                     kDamaged);
  }
  return indices;
}

// Native scales are floats or exponents, and releases differ in the shape of those of a whole
// tensor or row.
void check_native(const QuantizedLayout& layout, const Checkpoint& source,
                  const LinearSpec& linear) {
  const QuantizedLayout::Names name = layout.names(linear.module);
  const WeightFormat& format = layout.weights;
  source.expect(name.codes, {linear.rows, linear.columns * format.grid.bits / 8},
                layout.packed ? kI8 : kF8E4M3);
  const SourceTensor& scales = source.tensor(name.scales);
  std::vector shape{ceil_div(linear.rows, layout.rows_per_scale(linear)),
                    format.groups(linear.columns)};
  if (format.group_size == 0 && elements_of(scales.shape) == shape[0]) shape = scales.shape;
  const bool are_exponents = scales.dtype == kU8 || scales.dtype == kF8E8M0;
  source.expect(name.scales, shape, are_exponents ? std::optional(scales.dtype) : std::nullopt);
  if (layout.inputs && layout.inputs->has_stored_scale()) expect_scalar(source, name.input_scale);
}

// Model Optimizer drops some of the sides of 1 from the shapes of scales.
void check_modelopt(const QuantizedLayout& layout, const Checkpoint& source,
                    const LinearSpec& linear) {
  const QuantizedLayout::Names name = layout.names(linear.module);
  for (const TensorSpec& spec : layout.tensors(linear, FloatType::kF32)) {
    const std::vector<Index>& found = source.tensor(spec.name).shape;
    const bool fits = spec.name != name.codes && squeezed(found) == squeezed(spec.shape);
    source.expect(spec.name, fits ? found : spec.shape,
                  spec.dtype == kF32 ? std::nullopt : std::optional(spec.dtype));
  }
  if (source.contains(name.column_factors)) source.expect(name.column_factors, {linear.columns});
}

void expect_powers_of_two(std::span<const float> scales, const SourceTensor& tensor) {
  for (const float scale : scales) {
    if (e8m0_to_float(float_to_e8m0(scale)) == scale) continue;
    throw InputError(tensor.file,
                     fmt::format("tensor '{}' holds {}, and the scales of FP4 are powers of two",
                                 tensor.name, scale),
                     kDamaged);
  }
}

}  // namespace

bool QuantizedLayout::is_stored(const Checkpoint& source, const std::string& module) const {
  return source.contains(names(module).scales);
}

std::vector<std::string> QuantizedLayout::tensor_names(const Checkpoint& source,
                                                       const std::string& module) const {
  const Names name = names(module);
  std::vector<std::string> all{name.codes,        name.scales,        name.zero_points, name.shape,
                               name.global_scale, name.group_indices, name.input_scale};
  if (dialect == Dialect::kModelOpt) all.push_back(name.column_factors);
  std::erase_if(all, [&](const std::string& tensor) { return !source.contains(tensor); });
  return all;
}

Index QuantizedLayout::columns_stored(const Checkpoint& source, const std::string& module) const {
  const Names name = names(module);
  const SourceTensor& codes = source.tensor(name.codes);
  Index columns = codes.shape.size() == 2 ? codes.shape[1] : 0;
  if (weights.blocks != nullptr) {
    columns = columns / weights.blocks->bytes * weights.blocks->weights();
  } else if (codec()->codes == kU8) {
    columns = columns * 8 / weights.grid.bits;
  } else if (codec()->codes == kI32 && !pairs_rows() && columns > 0) {
    const SourceTensor& shape = source.tensor(name.shape);
    source.expect(name.shape, {2}, shape.dtype == kI32 ? kI32 : kI64);
    const Index most = columns * 32;
    columns = shape.dtype == kI32 ? source.read_as<std::int32_t>(shape, {0, 2})[1]
                                  : source.read_as<Index>(shape, {0, 2})[1];
    if (columns > most) columns = 0;
  }
  if (columns > 0) return columns;
  throw InputError(codes.file, "the tensors of '" + module + "' are not those of a matrix",
                   kDamaged);
}

void QuantizedLayout::check(const Checkpoint& source, const LinearSpec& linear) const {
  if (linear.transposed) {
    throw InputError(source.folder(),
                     "'" + linear.module + "' is quantized as a Conv1D, which cannot be read",
                     "decompress the model with the tool that made it, or use its dense original");
  }
  if (weights.granularity == Granularity::kGroup && linear.columns % weights.group_size != 0) {
    throw InputError(source.folder() / kConfigName,
                     fmt::format("groups of {} do not divide the {} columns of '{}'",
                                 weights.group_size, linear.columns, linear.module),
                     kWrongConfig);
  }
  if (dialect == Dialect::kNativeFp8) return check_native(*this, source, linear);
  if (dialect == Dialect::kModelOpt) return check_modelopt(*this, source, linear);
  const Names name = names(linear.module);
  for (const TensorSpec& spec : tensors(linear, FloatType::kF32)) {
    if (spec.dtype == kI64) continue;  // The stored shape only repeats the config.
    if (spec.dtype != kF32) {
      source.expect(spec.name, spec.shape, spec.dtype);
    } else if (spec.shape.size() == 1) {
      expect_scalar(source, spec.name);
    } else {  // Scales are in any of the float types.
      source.expect(spec.name, spec.shape);
    }
  }
  if (source.contains(name.group_indices))
    source.expect(name.group_indices, {linear.columns}, kI32);
}

QuantizedMatrix QuantizedLayout::load(const Checkpoint& source, const LinearSpec& linear,
                                      Range rows) const {
  const Names name = names(linear.module);
  if (const BlockCodec* blocks = weights.blocks) {
    const Range bytes = rows.scaled(blocks->row_bytes(linear.columns));
    return unpack_blocks(*blocks, source.read(source.tensor(name.codes), bytes), linear.columns);
  }
  const SourceTensor& scale_tensor = source.tensor(name.scales);
  const SourceTensor& codes = source.tensor(name.codes);
  QuantizedMatrix matrix{
      .format = weights,
      .type = dialect == Dialect::kCompressedTensors
                  ? float_type_of(scale_tensor.dtype).value_or(FloatType::kBF16)
                  : model_type,
      .rows = rows.size(),
      .columns = linear.columns,
      .codes = pairs_rows()
                   ? load_row_pairs(source, codes, rows, linear.columns)
                   : load_codes(source, codes, rows, linear.columns,
                                packed ? std::optional(Packing::of(weights.grid)) : std::nullopt)};

  const Index groups = matrix.groups();
  const Index step = rows_per_scale(linear);
  const Range scale_rows{rows.begin / step, ceil_div(rows.end, step)};
  const std::vector<float> scales = load_scales(source, scale_tensor, scale_rows.scaled(groups));
  if (weights.scales == ScaleKind::kPowerOfTwo && float_type_of(scale_tensor.dtype))
    expect_powers_of_two(scales, scale_tensor);
  if (weights.scales == ScaleKind::kE4M3)
    matrix.global_scale = source.read_floats(source.tensor(name.global_scale), {0, 1}).front();
  matrix.affines.reserve(matrix.rows * groups);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* own = scales.data() + (row / step - scale_rows.begin) * groups;
    for (Index group = 0; group < groups; ++group)
      matrix.affines.push_back({weights.grid.under_global(own[group], matrix.global_scale), 0});
  }
  if (!weights.symmetric) load_zero_points(source, source.tensor(name.zero_points), rows, matrix);
  if (source.contains(name.group_indices)) {
    matrix.group_of_column = load_group_indices(source, source.tensor(name.group_indices), matrix);
  }
  if (dialect == Dialect::kModelOpt && source.contains(name.column_factors))
    matrix.column_factors =
        source.read_floats(source.tensor(name.column_factors), {0, linear.columns});
  return matrix;
}

void expect_scalar(const Checkpoint& source, const std::string& name) {
  source.expect(name, std::vector<Index>(source.tensor(name).shape.empty() ? 0 : 1, 1));
}

}  // namespace shardpress
