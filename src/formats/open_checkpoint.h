#pragma once

#include "tensors/checkpoint.h"

namespace shardpress {

/// A checkpoint in any layout that can be read, under Hugging Face's names and with its config.
/// Throws `InputError`.
[[nodiscard]] Checkpoint open_checkpoint(const ModelLocation& location,
                                         Checkpoint::Config config = Checkpoint::Config::kRequired);

}  // namespace shardpress
