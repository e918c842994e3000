#pragma once

// Walks through dense blocks that only observe. Everything is collective.

#include "calibrate/saved_statistics.h"
#include "methods/prune/allocation.h"
#include "methods/smooth/smoothing.h"
#include "runtime/walk.h"

namespace shardpress {

/// Walks a block or an expert as it is, and returns the statistics of its sites' inputs.
[[nodiscard]] BlockFeatures survey_block(Worker worker, const StoredModel& model,
                                         const Block& block, const Walk& walk,
                                         const CalibrationBatches& batches);

[[nodiscard]] Survey survey_model(Worker worker, const StoredModel& model,
                                  const CalibrationBatches& batches, MemoryPools& pools, Log& log);
[[nodiscard]] Survey survey_model(const Cluster& cluster, const StoredModel& model,
                                  const SavedStatistics& saved);

/// Throws if the features, which are `what`, have overflowed.
void check_activations(Worker worker, const StoredModel& model,
                       const std::vector<FeatureStatistic>& features, const std::string& what);

}  // namespace shardpress
