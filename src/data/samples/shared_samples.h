#pragma once

#include <functional>

#include "cluster/cluster.h"
#include "data/samples/samples.h"

namespace shardpress {

/// Collective. Only rank 0 calls `read`, and every rank gets its result or its error.
[[nodiscard]] Samples read_on_root(const Cluster& cluster, const std::function<Samples()>& read);

}  // namespace shardpress
