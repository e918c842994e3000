#pragma once

// What a conversion writes: its tensors and its config.

#include <map>
#include <string>
#include <vector>

#include "stream/convert_request.h"
#include "stream/converted.h"
#include "stream/host_context.h"

namespace shardpress {

struct Conversion {
  /// What the tensors are made from: the source's, with experts as the format needs them.
  std::shared_ptr<const LogicalTensors> logical;
  /// By their new names.
  std::map<std::string, Converted> tensors;
  /// Scales of activations, which a dense model does not have.
  std::vector<std::string> dropped;
  /// The text of config.json.
  std::string config;
};

/// Collective. Throws at a request that cannot be met. Reads data only for a sparse format, whose
/// sizes depend on it. The result points into `source`.
[[nodiscard]] Conversion plan_conversion(const HostContext& context, const ConvertRequest& request,
                                         const LogicalCheckpoint& source);

}  // namespace shardpress
