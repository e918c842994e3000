#pragma once

#include "selftest/trial.h"

namespace shardpress::selftest {

/// Writes a random Llama, or with experts a Mixtral, in bfloat16 into a new folder.
void write_tiny_model(Trial& trial, const Path& folder, Index experts);

/// Writes ragged rows of its token ids, as JSON Lines.
void write_tiny_samples(Trial& trial, const Path& file);

}  // namespace shardpress::selftest
