#pragma once

// How one quantized linear layer is stored as tensors: by compressed-tensors, as native FP8, by
// Model Optimizer, or in GGUF's blocks.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <array>
#include "device/quantized_rows.h"
#include "device/transfer.h"
#include "models/architecture.h"
#include "tensors/checkpoint.h"

namespace shardpress {

/// A rank's bytes of some output tensors, by name. Joined in rank order, they are the tensors.
using TensorPieces = std::map<std::string, Outbound>;

/// Starts bringing floats from a back end's memory to the host, in `type`.
[[nodiscard]] Outbound store_floats(Backend& device, std::span<const float> values, FloatType type);

/// A row of the table of codecs: how the codes and scales of one kind of weights become tensors.
struct Codec {
  /// The `format` of a group in `quantization_config`.
  std::string_view name;
  /// The weights that the codec is for.
  bool floating;
  ScaleKind scale_kind;
  bool packed;
  /// I32 words hold integers, whose true shape is then stored too. U8 holds two FP4 codes.
  DType codes;
  /// Nothing for scales in a float type.
  std::optional<DType> scales;
};

/// Whose names and shapes a layer's tensors have. Outside compressed-tensors, float scales are
/// written as float32, and codes are named `weight` even where they are packed.
enum class Dialect { kCompressedTensors, kNativeFp8, kModelOpt };

struct QuantizedLayout {
  struct Names {
    std::string codes;
    std::string scales;
    std::string zero_points;
    std::string shape;
    std::string global_scale;
    std::string group_indices;
    std::string input_scale;
    std::string column_factors;
  };

  WeightFormat weights;
  std::optional<InputFormat> inputs;
  /// Codes fill words as `Packing` says, and so do zero points, but down the rows. Otherwise a code
  /// takes a byte.
  bool packed;
  Dialect dialect = Dialect::kCompressedTensors;
  /// The type to which weights decode. In compressed-tensors, that of the scales says it instead.
  FloatType model_type = FloatType::kBF16;
  /// The last parts of the names of scales in the other dialects, which differ between releases.
  std::string_view native_scale = "weight_scale_inv";
  std::string_view native_input_scale = "input_scale";

  /// The layout in which loaders of compressed-tensors expect a scheme.
  [[nodiscard]] static QuantizedLayout of(const Scheme& scheme);
  [[nodiscard]] static QuantizedLayout of_modelopt(const Scheme& scheme, FloatType model_type);

  [[nodiscard]] bool is_native_fp8() const { return dialect == Dialect::kNativeFp8; }
  /// Model Optimizer's INT4 has a byte for each column of two rows, in place of words.
  [[nodiscard]] bool pairs_rows() const {
    return dialect == Dialect::kModelOpt && packed && !weights.grid.floating;
  }

  /// Means nothing for blocks. Null only while a config that pairs the weights with the wrong
  /// packing is being refused.
  [[nodiscard]] const Codec* codec() const;
  /// The rows that share each row of stored scales.
  [[nodiscard]] Index rows_per_scale(const LinearSpec& linear) const {
    return weights.granularity == Granularity::kTensor ? linear.rows : weights.block_rows;
  }
  /// "int4, groups of 128; int8 inputs".
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] Names names(const std::string& module) const;
  /// The tensors that stand in place of the layer's weight, in a model of `type`.
  [[nodiscard]] std::vector<TensorSpec> tensors(const LinearSpec& linear, FloatType type) const;

  /// Adds a rank's rows, which start at `first_row`, a multiple of 16. What several rows share
  /// comes with the first of them.
  void store(Backend& device, const LinearSpec& linear, Index first_row, const QuantizedRows& rows,
             float input_scale, TensorPieces& pieces) const;

  /// Whether the checkpoint has the module's scales.
  [[nodiscard]] bool is_stored(const Checkpoint& source, const std::string& module) const;
  /// The names of the module's tensors in this layout, as far as the checkpoint has them.
  [[nodiscard]] std::vector<std::string> tensor_names(const Checkpoint& source,
                                                      const std::string& module) const;
  /// The weight's columns, going by the stored tensors alone. Throws `InputError`.
  [[nodiscard]] Index columns_stored(const Checkpoint& source, const std::string& module) const;
  /// Throws `InputError` unless the checkpoint holds the layer in this layout.
  void check(const Checkpoint& source, const LinearSpec& linear) const;
  /// Reads and unpacks rows of a layer that has passed `check`.
  [[nodiscard]] QuantizedMatrix load(const Checkpoint& source, const LinearSpec& linear,
                                     Range rows) const;

  friend bool operator==(const QuantizedLayout&, const QuantizedLayout&) = default;
};

/// The scales of a block's cached keys and values, in that order.
[[nodiscard]] std::array<TensorSpec, 2> cache_scales(const BlockSpec& block, Dialect dialect,
                                                     FloatType type = FloatType::kF32);

/// Throws `InputError` unless the tensor is one float, of shape [] or [1].
void expect_scalar(const Checkpoint& source, const std::string& name);

}  // namespace shardpress
