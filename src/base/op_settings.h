#pragma once

// Settings that a model's description states and a kernel reads.

#include <cstdint>

namespace shardpress {

enum class Activation { kSilu, kGeluTanh, kGelu, kRelu };

/// How a router's logits become a choice of experts.
struct RouterRule {
  /// The number of experts that each token goes to.
  std::int32_t top_k = 0;
  /// Whether scores are sigmoids of the logits, and not their softmax.
  bool sigmoid = false;
  /// Only the experts of the best groups are considered. A group's worth is that of its best two.
  std::int32_t groups = 1;
  std::int32_t kept_groups = 1;
  /// Whether the chosen experts' weights are divided by their sum, or by `least_sum` if larger.
  bool normalizes = true;
  float least_sum = 1e-20F;
  /// Multiplies the chosen experts' weights, after any normalization.
  float scale = 1;
};

}  // namespace shardpress
