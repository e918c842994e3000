#pragma once

#include "models/architecture.h"

namespace shardpress {

struct RopeStyle {
  /// The base that transformers assumes where the config is silent.
  double default_base = 10000;
  /// The share of a head that is rotated by default, if the family reads that setting.
  std::optional<double> default_share;
  bool interleaved = false;
  /// The settings that transformers assumes if there are none, as JSON.
  const char* default_settings = "{}";
  /// Whether the older names "su" and "yarn" stand for LongRoPE, as in Phi-3.
  bool is_always_long = false;
  /// Whether `default_base` holds even if the settings give another.
  bool disregards_base = false;
};

/// Reads the model's one kind of RoPE, as transformers 4 or 5 spells it, for heads of `size`
/// dimensions. It needs the model's `context`.
[[nodiscard]] Rope read_rope(const Fields& config, Index size, const RopeStyle& style,
                             Architecture& model);
/// Reads one kind of RoPE from `settings`, which are found under the config's `key`.
[[nodiscard]] Rope read_rope(const Fields& config, const std::string& key, const Fields& settings,
                             Index size, const RopeStyle& style, Architecture& model);

/// Reads the RoPE of one kind of attention, as Gemma 3 and OLMo 3 give it. transformers 5 has
/// settings for each kind. Earlier configs have `rope_scaling`, for full attention alone.
[[nodiscard]] Rope read_rope_of_kind(const Fields& config, bool is_sliding, Index size,
                                     const RopeStyle& style, Architecture& model);

/// Mistral's scaling of queries by position.
[[nodiscard]] std::optional<Temperature> read_temperature(const Fields& config,
                                                          const RopeStyle& style);

/// Radians per position, before any RoPE scaling.
[[nodiscard]] std::vector<float> rope_frequencies(Index pairs, double base);
/// What DeepSeek multiplies attention's scores by under RoPE scaling.
[[nodiscard]] double rope_score_gain(const Fields& config, const RopeStyle& style,
                                     Architecture& model);

}  // namespace shardpress
