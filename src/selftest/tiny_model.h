#pragma once

#include "selftest/trial.h"

namespace shardpress::selftest {

/// Writes a random Llama, or with experts a Mixtral, in bfloat16 into a new folder.
void write_tiny_model(Trial& trial, const Path& folder, Index experts);

/// Writes samples of different lengths for the tiny model, as JSON Lines of token ids.
void write_tiny_samples(Trial& trial, const Path& file);

}  // namespace shardpress::selftest
