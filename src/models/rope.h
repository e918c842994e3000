#pragma once

#include "models/architecture.h"

namespace shardpress {

struct RopeStyle {
  /// The base that transformers assumes where the config is silent.
  double default_base = 10000;
  /// The share of a head that is rotated by default, if the family reads that setting.
  std::optional<double> default_share;
  bool interleaved = false;
};

/// Reads the model's one kind of RoPE, as transformers 4 or 5 spells it, for heads of `size`
/// dimensions. It needs the model's `context`.
[[nodiscard]] Rope read_rope(const Fields& config, Index size, const RopeStyle& style,
                             Architecture& model);
/// Reads one kind of RoPE from `settings`, which are found under the config's `key`.
[[nodiscard]] Rope read_rope(const Fields& config, const std::string& key, const Fields& settings,
                             Index size, const RopeStyle& style, Architecture& model);

/// Radians per position, before any RoPE scaling.
[[nodiscard]] std::vector<float> rope_frequencies(Index pairs, double base);
/// What DeepSeek multiplies attention's scores by under RoPE scaling.
[[nodiscard]] double rope_score_gain(const Fields& config);

}  // namespace shardpress
