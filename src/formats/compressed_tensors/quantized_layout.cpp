// The layout's tensors, and writing them. Reading is in quantized_reading.cpp.

#include "formats/compressed_tensors/quantized_layout.h"

#include <fmt/format.h>

#include <array>

#include "device/kernels/kernel.h"
#include "formats/gguf/blocks.h"

namespace shardpress {
namespace {

constexpr Index kWordBytes = Packing::kWordBytes;

constexpr std::array kCodecs{
    Codec{"int-quantized", false, ScaleKind::kFloat, false, kI8},
    Codec{"pack-quantized", false, ScaleKind::kFloat, true, kI32},
    Codec{"float-quantized", true, ScaleKind::kFloat, false, kF8E4M3},
    Codec{"nvfp4-pack-quantized", true, ScaleKind::kE4M3, true, kU8, kF8E4M3},
    Codec{"mxfp4-pack-quantized", true, ScaleKind::kPowerOfTwo, true, kU8, kU8},
    Codec{"mxfp8-quantized", true, ScaleKind::kPowerOfTwo, false, kF8E4M3, kU8},
};

Outbound store_codes(Backend& device, const QuantizedRows& matrix, bool packed) {
  const Packing packing = Packing::of(matrix.format.grid);
  const Index row_bytes = packed ? packing.words(matrix.columns) * kWordBytes : matrix.columns;
  Buffer<std::byte> bytes(device, matrix.rows * row_bytes);
  if (packed) {
    device.launch(PackCodes{matrix.codes.data(), matrix.rows, matrix.columns, packing,
                            reinterpret_cast<std::uint32_t*>(bytes.data())});
  } else {
    device.copy(std::as_bytes(matrix.codes.span()), bytes.data());
  }
  return {device, std::move(bytes)};
}

Outbound store_row_pairs(Backend& device, const QuantizedRows& matrix) {
  Buffer<std::byte> bytes(device, matrix.rows / 2 * matrix.columns);
  device.launch(PackRowPairs{matrix.codes.data(), matrix.rows / 2, matrix.columns,
                             reinterpret_cast<std::uint8_t*>(bytes.data())});
  return {device, std::move(bytes)};
}

Outbound store_zero_points(Backend& device, const QuantizedRows& matrix) {
  const Packing packing = Packing::of(matrix.format.grid);
  Buffer<std::byte> bytes(device, packing.words(matrix.rows) * matrix.groups() * kWordBytes);
  device.launch(PackZeroPoints{matrix.affines.data(), matrix.rows, matrix.groups(),
                               matrix.format.grid, reinterpret_cast<std::uint32_t*>(bytes.data())});
  return {device, std::move(bytes)};
}

// Stores the scales of every `step`th row of the whole matrix.
Outbound store_scales(Backend& device, const QuantizedRows& matrix, Index first_row, Index step,
                      FloatType type) {
  const Index skipped = std::min(round_up(first_row, step) - first_row, matrix.rows);
  const Index rows = ceil_div(matrix.rows - skipped, step);
  const Index groups = matrix.groups();
  const ScaleKind kind = matrix.format.scales;
  const Index width = kind == ScaleKind::kFloat ? dtype_of(type).bits / 8 : 1;
  Buffer<std::byte> bytes(device, rows * groups * width);
  device.launch(StoreScales{matrix.affines.data() + skipped * groups, rows, groups, step * groups,
                            kind, type, matrix.format.grid.to_local(matrix.global_scale),
                            bytes.data()});
  return {device, std::move(bytes)};
}

Outbound store_blocks(Backend& device, const QuantizedRows& matrix) {
  BlockCodec codec = *matrix.format.blocks;
  codec.name = nullptr;  // A kernel takes no pointer to the host.
  const Index blocks = matrix.rows * matrix.columns / codec.weights();
  Buffer<std::byte> bytes(device, blocks * codec.bytes);
  device.launch(PackBlocks{matrix.codes.data(), matrix.affines.data(), matrix.units.data(), blocks,
                           codec, reinterpret_cast<std::uint8_t*>(bytes.data())});
  return {device, std::move(bytes)};
}

FloatType input_scale_type(const InputFormat& inputs, FloatType type) {
  return inputs.dynamic ? FloatType::kF32 : type;
}

std::vector<Index> scalar_shape(Dialect dialect) {
  return dialect == Dialect::kModelOpt ? std::vector<Index>() : std::vector<Index>{1};
}

std::vector<Index> scale_shape(const QuantizedLayout& layout, const LinearSpec& linear) {
  const WeightFormat& format = layout.weights;
  const Index rows = ceil_div(linear.rows, format.block_rows);
  const Index groups = format.groups(linear.columns);
  if (format.granularity == Granularity::kTensor) return scalar_shape(layout.dialect);
  if (layout.dialect != Dialect::kModelOpt || format.granularity == Granularity::kGroup)
    return {rows, groups};
  if (format.granularity == Granularity::kChannel) return {rows};
  return {rows, 1, groups, 1};
}

}  // namespace

Outbound store_floats(Backend& device, std::span<const float> values, FloatType type) {
  Buffer<std::byte> bytes(device, std::ssize(values) * dtype_of(type).bits / 8);
  device.launch(StoreFloats{values.data(), std::ssize(values), type, bytes.data()});
  return {device, std::move(bytes)};
}

QuantizedLayout QuantizedLayout::of(const Scheme& scheme) {
  const Grid& grid = scheme.weights.grid;
  // vLLM takes integer weights unpacked only beside integer activations.
  const bool packed =
      grid.floating ? grid.bits < 8 : !scheme.inputs || scheme.inputs->grid.floating;
  return {scheme.weights, scheme.inputs, packed};
}

QuantizedLayout QuantizedLayout::of_modelopt(const Scheme& scheme, FloatType model_type) {
  const Scheme own = scheme.under(ScaleRules::kModelOpt);
  return {own.weights,        own.inputs, own.weights.grid.bits < 8,
          Dialect::kModelOpt, model_type, "weight_scale"};
}

const Codec* QuantizedLayout::codec() const {
  const auto* found = std::ranges::find_if(kCodecs, [&](const Codec& each) {
    return each.floating == weights.grid.floating && each.scale_kind == weights.scales &&
           each.packed == packed;
  });
  return found == kCodecs.end() ? nullptr : found;
}

std::string QuantizedLayout::describe() const {
  if (!inputs) return weights.describe();
  return fmt::format("{}; {}{}{} inputs", weights.describe(), inputs->dynamic ? "" : "static ",
                     inputs->grid.floating ? "fp" : "int", inputs->grid.bits);
}

QuantizedLayout::Names QuantizedLayout::names(const std::string& module) const {
  if (weights.blocks != nullptr) return {blocks_name(module + ".weight", *weights.blocks)};
  const bool is_own = dialect == Dialect::kCompressedTensors;
  const bool global_inputs = inputs && inputs->scales == ScaleKind::kE4M3;
  const auto named = [&](std::string_view leaf) { return (module + '.').append(leaf); };
  return {.codes = named(packed && is_own ? "weight_packed" : "weight"),
          .scales = named(is_own ? "weight_scale" : native_scale),
          .zero_points = module + ".weight_zero_point",
          .shape = module + ".weight_shape",
          .global_scale = named(is_own ? "weight_global_scale" : "weight_scale_2"),
          .group_indices = module + ".weight_g_idx",
          .input_scale = named(!is_own         ? native_input_scale
                               : global_inputs ? "input_global_scale"
                                               : "input_scale"),
          .column_factors = module + ".pre_quant_scale"};
}

std::vector<TensorSpec> QuantizedLayout::tensors(const LinearSpec& linear, FloatType type) const {
  const Names name = names(linear.module);
  if (weights.blocks != nullptr)
    return {{name.codes, kU8, {linear.rows, weights.blocks->row_bytes(linear.columns)}}};
  const Packing packing = Packing::of(weights.grid);
  const Index groups = weights.groups(linear.columns);
  const Codec& own = *codec();
  const Index width = packed ? packing.words(linear.columns) * 32 / own.codes.bits : linear.columns;
  std::vector<TensorSpec> specs{{name.codes, own.codes, {linear.rows, width}}};
  if (pairs_rows()) {
    specs.front() = {name.codes, kU8, {linear.rows / 2, linear.columns}};
  } else if (own.codes == kI32) {
    specs.push_back({name.shape, kI64, {2}});
  }
  if (dialect != Dialect::kCompressedTensors) type = FloatType::kF32;
  specs.push_back({name.scales, own.scales.value_or(dtype_of(type)), scale_shape(*this, linear)});
  if (weights.scales == ScaleKind::kE4M3)
    specs.push_back({name.global_scale, kF32, scalar_shape(dialect)});
  if (!weights.symmetric) {
    specs.push_back({name.zero_points, kI32, {packing.words(linear.rows), groups}});
  }
  if (inputs && inputs->has_stored_scale()) {
    specs.push_back(
        {name.input_scale, dtype_of(input_scale_type(*inputs, type)), scalar_shape(dialect)});
  }
  return specs;
}

void QuantizedLayout::store(Backend& device, const LinearSpec& linear, Index first_row,
                            const QuantizedRows& rows, float input_scale,
                            TensorPieces& pieces) const {
  if (rows.rows == 0) return;
  const Names name = names(linear.module);
  if (weights.blocks != nullptr) {
    pieces.emplace(name.codes, store_blocks(device, rows));
    return;
  }
  const FloatType type = dialect == Dialect::kCompressedTensors ? rows.type : FloatType::kF32;
  pieces.emplace(name.codes,
                 pairs_rows() ? store_row_pairs(device, rows) : store_codes(device, rows, packed));
  if (!weights.symmetric) pieces.emplace(name.zero_points, store_zero_points(device, rows));
  pieces.emplace(name.scales, store_scales(device, rows, first_row, rows_per_scale(linear), type));
  if (first_row > 0) return;

  if (codec()->codes == kI32 && !pairs_rows()) {
    const std::array shape{linear.rows, linear.columns};
    const auto bytes = std::as_bytes(std::span(shape));
    pieces.emplace(name.shape, Bytes(bytes.begin(), bytes.end()));
  }
  if (weights.scales == ScaleKind::kE4M3) {
    pieces.emplace(name.global_scale, narrow(std::array{rows.global_scale}, FloatType::kF32));
  }
  if (inputs && inputs->has_stored_scale()) {
    pieces.emplace(name.input_scale,
                   narrow(std::array{input_scale}, input_scale_type(*inputs, type)));
  }
}

std::array<TensorSpec, 2> cache_scales(const BlockSpec& block, Dialect dialect, FloatType type) {
  const std::string& attention = block.attention()->module;
  // Model Optimizer names these two projections even in a model that has others.
  if (dialect == Dialect::kModelOpt)
    return {{{attention + ".k_proj.k_scale", kF32, {}}, {attention + ".v_proj.v_scale", kF32, {}}}};
  return {{{attention + ".k_scale", dtype_of(type), {1}},
           {attention + ".v_scale", dtype_of(type), {1}}}};
}

}  // namespace shardpress
