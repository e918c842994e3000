#pragma once

#include <string>

#include "checkpoint/logical_checkpoint.h"
#include "stream/work.h"

namespace shardpress {

/// Collective. Opens a checkpoint, and makes sure that all ranks see the same tensors.
[[nodiscard]] inline LogicalCheckpoint open_on_all_ranks(const HostContext& context,
                                                         const std::string& model) {
  const Cluster& cluster = context.cluster;
  LogicalCheckpoint source = cluster.agreed([&] { return LogicalCheckpoint(model); });
  std::string view = pretty(source.checkpoint().config_json());
  for (const auto& [name, tensor] : source.checkpoint().tensors()) {
    view += name + std::string(tensor.dtype.name) + format_shape(tensor.shape);
  }
  check_same_view(cluster, model, view);
  for (const std::string& note : source.checkpoint().notes()) context.log.warn(note);
  return source;
}

}  // namespace shardpress
