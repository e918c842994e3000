// What Qwen's mixtures of experts have in common.
#pragma once

#include "models/decoder.h"

namespace shardpress {

/// What a family's config assumes where it is silent.
struct QwenExperts {
  Index width;
  Index experts;
  Index top_k;
  bool normalizes;
  /// The inner features of the gated shared expert; 0 if there is none.
  Index shared_width = 0;
};

/// Appends the experts of the block with this number, or its dense MLP.
void add_qwen_experts(const Decoder& decoder, BlockSpec& block, Index number,
                      const QwenExperts& defaults);

}  // namespace shardpress
