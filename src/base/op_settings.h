#pragma once

// Settings that a model's description states and a kernel reads.

#include <cstdint>

namespace shardpress {

enum class Activation { kSilu, kGeluTanh, kGelu, kRelu, kSquaredRelu, kSigmoid };

/// How an MLP departs from f(gate) * up.
struct Clamping {
  /// Caps the gate above, and up on both sides; 0 for no limit.
  float limit = 0;
  /// Whether the gate is capped after its activation function, and not before.
  bool caps_activation = false;
  /// SiLU becomes x * sigmoid(alpha * x).
  float alpha = 1;
  /// Added to up, once that is clamped.
  float up_offset = 0;
};

/// How a scan's input x becomes the logarithm of a decay, given a head's rate.
struct DecayRule {
  /// The usual rule is -rate * step, where the step is softplus(x) within these bounds.
  float least_step = 0;
  float most_step = 3e38F;
  /// Unless this is 0, the rule is lower_bound * sigmoid(rate * x).
  float lower_bound = 0;
};

constexpr int kMostStreams = 8;

enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kRootOfSoftplus };

/// How a router's logits become a choice of experts.
struct RouterRule {
  /// The number of experts that each token goes to.
  std::int32_t top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  /// Only the experts of the best groups are considered. A group's worth is that of its best two.
  std::int32_t groups = 1;
  std::int32_t kept_groups = 1;
  /// Whether the chosen experts' weights are divided by their sum, or by `least_sum` if larger.
  bool normalizes = true;
  float least_sum = 1e-20F;
  /// Multiplies the chosen experts' weights, after any normalization.
  float scale = 1;
  /// Whether the top-k is of the logits, which unlike their sigmoids do not saturate.
  bool chooses_by_logit = false;
};

}  // namespace shardpress
