// Linear attention and state-space layers, as several families have them.
#pragma once

#include "models/decoder.h"

namespace shardpress {

/// Qwen's gated delta net. If `is_fused`, two layers hold all its inputs, key head by key head.
void add_gated_delta_net(Decoder& decoder, BlockSpec& block, bool is_fused,
                         Activation gate = Activation::kSilu);

/// Kimi's delta attention, which has a decay for each channel.
struct KdaShape {
  KdaShape(const Fields& config, Index default_heads);

  Index heads;
  Index head_size;
  Index taps;
  DecayRule decay_rule;
  /// The shape of `A_log`.
  std::vector<Index> rates{heads};
};
void add_kimi_delta_attention(const Decoder& decoder, BlockSpec& block, const KdaShape& shape);

struct MambaShape {
  Index heads;
  Index head_size;
  Index state;
  Index groups;
  Index taps;
  Activation activation;
  DecayRule decay_rule;
  bool has_bias;
  bool has_convolution_bias;
  /// See `NormSpec::groups`.
  Index norm_groups = 1;
};
void add_mamba(const Decoder& decoder, BlockSpec& block, const NormSpec& norm, const char* module,
               const MambaShape& shape);

/// The bounds that a config's pair of numbers sets on Mamba's time step, if it has one.
[[nodiscard]] DecayRule read_step_limits(const Fields& config, const std::string& key);

}  // namespace shardpress
