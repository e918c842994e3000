#pragma once

#include "calibrate/saved_statistics.h"
#include "checkpoint/stored_model.h"

namespace shardpress {

/// Writes a file of statistics as the importance matrix that llama-quantize takes.
void write_imatrix(const StoredModel& model, const Path& statistics, const Provenance& provenance,
                   const Path& output);

}  // namespace shardpress
