#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/range.h"
#include "quant/block_codec.h"

namespace shardpress {

/// The weights that share a scale.
enum class Granularity { kTensor, kChannel, kGroup, kBlock };

struct WeightFormat {
  Grid grid;
  Granularity granularity;
  /// The consecutive columns of a group or block. Groups divide a row; a last block may be short.
  Index group_size = 0;
  bool symmetric = true;
  ScaleKind scales = ScaleKind::kFloat;
  /// The rows that share scales, where that is not the whole tensor.
  Index block_rows = 1;
  /// Set for the types of GGUF.
  const BlockCodec* blocks = nullptr;

  [[nodiscard]] static WeightFormat of(const BlockCodec& codec);
  /// A row must have a multiple of this many columns.
  [[nodiscard]] Index column_unit() const {
    return blocks != nullptr ? blocks->weights() : group_size;
  }

  [[nodiscard]] Index columns_per_scale(Index columns) const {
    return granularity == Granularity::kGroup || granularity == Granularity::kBlock ? group_size
                                                                                    : columns;
  }
  [[nodiscard]] Index groups(Index columns) const {
    return ceil_div(columns, columns_per_scale(columns));
  }
  /// Whether a job may choose `group_size`. The other formats define theirs.
  [[nodiscard]] bool has_free_groups() const {
    return granularity == Granularity::kGroup && scales == ScaleKind::kFloat;
  }
  /// Whether one scale covers all the layers that an engine fuses.
  [[nodiscard]] bool spans_siblings() const {
    return granularity == Granularity::kTensor || scales == ScaleKind::kE4M3;
  }
  /// Whether those layers may each have their own all the same, as in Model Optimizer's FP8.
  [[nodiscard]] bool lets_siblings_differ() const {
    return granularity == Granularity::kTensor && grid.rules == ScaleRules::kModelOpt;
  }
  /// The precision in which a nearest code is chosen. A scale that is not stored in the model's
  /// type may have more bits than that holds.
  [[nodiscard]] FloatType rounding_steps(FloatType model) const {
    const bool is_narrow = scales == ScaleKind::kFloat && grid.rules != ScaleRules::kModelOpt;
    return is_narrow ? model : FloatType::kF32;
  }
  /// The type to which loaders round a dequantized weight, in a model of this type.
  [[nodiscard]] FloatType decoded_type(FloatType model) const {
    if (blocks != nullptr) return FloatType::kF32;
    return scales == ScaleKind::kFloat || grid.rules == ScaleRules::kModelOpt ? model
                                                                              : FloatType::kBF16;
  }

  /// "int4, groups of 128".
  [[nodiscard]] std::string describe() const;

  friend bool operator==(const WeightFormat&, const WeightFormat&) = default;
};

/// Symmetric quantization of a layer's input, at serving time.
struct InputFormat {
  Grid grid;
  /// Scales are found on the fly, for each token. Otherwise there is one, found by calibration.
  bool dynamic;
  /// The features that share a dynamic scale; 0 for all.
  Index group_size = 0;
  ScaleKind scales = ScaleKind::kFloat;

  /// Whether the file holds a static scale, or a global one above the dynamic ones.
  [[nodiscard]] bool has_stored_scale() const { return !dynamic || scales == ScaleKind::kE4M3; }
  /// The static or global scale, from the largest input magnitude that calibration saw.
  [[nodiscard]] float stored_scale(float largest, FloatType type) const {
    return dynamic ? grid.fit_global(largest, type) : grid.fit_symmetric(largest, type).scale;
  }

  /// `stored` is the static or global scale, if it has one.
  [[nodiscard]] ActivationQuantizer quantizer(float stored) const {
    ActivationQuantizer result{
        .grid = grid, .group_size = static_cast<std::int32_t>(group_size), .scales = scales};
    if (has_stored_scale()) (dynamic ? result.global_scale : result.static_scale) = stored;
    return result;
  }

  friend bool operator==(const InputFormat&, const InputFormat&) = default;
};

struct Scheme {
  std::string_view name;
  WeightFormat weights;
  std::optional<InputFormat> inputs;

  [[nodiscard]] bool has_static_inputs() const { return inputs && inputs->has_stored_scale(); }
  [[nodiscard]] Scheme under(ScaleRules rules) const {
    Scheme other = *this;
    other.weights.grid.rules = rules;
    if (other.inputs) other.inputs->grid.rules = rules;
    return other;
  }
};

/// The schemes that a job can name. Names and meanings are those of compressed-tensors' presets.
[[nodiscard]] std::span<const Scheme> schemes();

/// Requires the name of one of `schemes()`.
[[nodiscard]] const Scheme& scheme_named(std::string_view name);

/// The scheme of a GGUF type, or of a mix of llama.cpp's, which has its base type's weights.
/// Nothing for any other name.
[[nodiscard]] std::optional<Scheme> gguf_scheme_named(std::string_view name);

}  // namespace shardpress
