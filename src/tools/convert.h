#pragma once

#include "stream/conversion.h"

namespace shardpress {

struct ConvertSummary {
  Index source_bytes;
  Index output_bytes;
  Index shards;
};

/// Collective. Checks a request, writes its output and publishes it. Each file has one writer.
[[nodiscard]] ConvertSummary convert(const HostContext& context, const ConvertRequest& request);
/// Converts a source that is open already, and may be in memory. `request.input` names it.
ConvertSummary convert(const HostContext& context, const ConvertRequest& request,
                       const LogicalCheckpoint& source);

}  // namespace shardpress
