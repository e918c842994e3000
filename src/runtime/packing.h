#pragma once

// Where samples go in their batches, which follows from their lengths alone.

#include <functional>

#include "runtime/batch.h"

namespace shardpress {

[[nodiscard]] std::vector<Index> lengths_of(std::span<const Sample> samples);

/// Adds a sample's columns to the last batch, or to a new one.
void place_sample(Index length, int part, Index batch_tokens, std::vector<Batch>& batches);

/// The batches that `hold_out` gives, without their tokens.
[[nodiscard]] CalibrationBatches lay_out_samples(Index samples,
                                                 const std::function<Index(Index)>& length_of,
                                                 Index held_out, Index batch_tokens);

}  // namespace shardpress
