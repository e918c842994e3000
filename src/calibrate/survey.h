#pragma once

// Sweeps through dense blocks that only look. Everything is collective.

#include "calibrate/saved_statistics.h"
#include "methods/prune/allocation.h"
#include "methods/smooth/smoothing.h"

namespace shardpress {

/// Adds these sites to `features`. It takes `store` through them, but for the MLP's output.
void survey_sites(Worker worker, const StoredModel& model, BlockExecutor& executor,
                  const Block& block, std::span<const Site> sites, ActivationStore& store,
                  const CalibrationBatches& batches, BlockFeatures& features);

[[nodiscard]] Survey survey_model(Worker worker, const StoredModel& model,
                                  const CalibrationBatches& batches, MemoryPools& pools, Log& log);
[[nodiscard]] Survey survey_model(const Cluster& cluster, const StoredModel& model,
                                  const SavedStatistics& saved);

/// Throws if the features, which are `what`, have overflowed.
void check_activations(Worker worker, const StoredModel& model,
                       const std::vector<FeatureStatistic>& features, const std::string& what);

}  // namespace shardpress
