// The layers that hold a model's weights.
#pragma once

#include <string>
#include <vector>

#include "base/range.h"

namespace shardpress {

struct TensorShape {
  std::string name;
  std::vector<Index> shape;
};

/// A linear layer, as `rows` outputs by `columns` inputs.
struct LinearSpec {
  std::string module;
  Index rows;
  Index columns;
  bool has_bias = false;
  /// Whether it is stored as [columns, rows], like GPT-2's Conv1D.
  bool transposed = false;
  /// Empty for a plain parameter, which no loader takes quantized.
  const char* weight_suffix = ".weight";

  [[nodiscard]] std::string weight() const { return module + weight_suffix; }
  [[nodiscard]] std::string bias() const { return module + ".bias"; }
  [[nodiscard]] std::vector<Index> stored_shape() const {
    return transposed ? std::vector{columns, rows} : std::vector{rows, columns};
  }
};

struct NormSpec {
  /// Empty for a norm that has no weight.
  std::string module;
  Index size;
  float epsilon;
  /// Whether it is a LayerNorm, which subtracts the mean and has a bias, and not an RMSNorm.
  bool centered = false;
  /// Added to each stored weight to give its gain, as in Gemma's 1 + w.
  float gain_offset = 0;
  /// The equal runs of its features that are each normalized by themselves.
  Index groups = 1;
  const char* weight_suffix = ".weight";

  [[nodiscard]] bool is_bare() const { return module.empty(); }
  [[nodiscard]] std::string weight() const { return module + weight_suffix; }
  [[nodiscard]] std::string bias() const { return module + ".bias"; }
};

/// The settings that a RoPE's frequencies came from, for formats that state those instead.
struct RopeOrigin {
  double base = 0;
  /// The config's `rope_type`.
  std::string scaling;
  double factor = 1;
  // YaRN's.
  double original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncates = true;
  double mscale_all_dim = 0;

  friend bool operator==(const RopeOrigin&, const RopeOrigin&) = default;
};

/// Rotary position embedding.
struct Rope {
  /// Radians per position, for each pair of rotated dimensions.
  std::vector<float> frequencies;
  /// Multiplies sines and cosines.
  float amplitude = 1;
  /// The NoPE dimensions at the start of each head, which are not rotated.
  Index offset = 0;
  /// Whether neighbouring dimensions are paired, and not the two halves.
  bool interleaved = false;
  /// The positions from one column to the next, which for pooled keys is their rate.
  Index spacing = 1;
  /// LongRoPE's frequencies for samples of more than `short_context` tokens.
  std::vector<float> long_frequencies;
  Index short_context = 0;
  RopeOrigin origin;

  [[nodiscard]] Rope spaced(Index positions) const {
    Rope rope = *this;
    rope.spacing = positions;
    return rope;
  }
  /// The rotation that undoes this one's.
  [[nodiscard]] Rope reversed() const {
    Rope rope = *this;
    for (float& frequency : rope.frequencies) frequency = -frequency;
    for (float& frequency : rope.long_frequencies) frequency = -frequency;
    return rope;
  }
  friend bool operator==(const Rope&, const Rope&) = default;
};

}  // namespace shardpress
