#pragma once

#include "models/architecture.h"

namespace shardpress {

/// What an engine keeps of a sequence's past, on all its devices and without paging or copies.
struct ServingCache {
  /// Keys and values, or latents, that stay for the whole sequence.
  Index token_bytes = 0;
  /// What does not grow: full windows, and the states of scans and their convolutions.
  Index sequence_bytes = 0;
};

/// Takes scans' states to be float32 and all else to have 16 bits, but for keys and values in FP8.
[[nodiscard]] ServingCache serving_cache(const Architecture& model, bool is_fp8);

}  // namespace shardpress
