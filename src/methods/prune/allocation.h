#pragma once

// Sharing a sparsity out among layers. This reads the weights on the host, a piece at a time.

#include "base/log.h"
#include "checkpoint/stored_model.h"
#include "cluster/cluster.h"
#include "device/kernels/statistics.h"
#include "methods/method.h"

namespace shardpress {

/// What each module's input is in the dense model.
using Survey = std::map<const LinearSpec*, std::shared_ptr<const std::vector<FeatureStatistic>>>;

/// Collective. Fills in `method.allocated` for the layers whose pruning spans the model or follows
/// outliers. `survey` is read for those whose pruning needs one. Warns of a layer that is left
/// next to nothing, or throws `RunError` if the method is strict.
void allocate_sparsity(const Cluster& cluster, const StoredModel& model, const Survey& survey,
                       Method& method, Log& log);

}  // namespace shardpress
