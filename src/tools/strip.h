#pragma once

#include <string>

#include "stream/work.h"

namespace shardpress {

struct StripRequest {
  std::string checkpoint;
  /// By default, the checkpoint's folder with ".pruned" added.
  std::string output;
  bool everything = false;
  bool overwrite = false;
};

struct StripSummary {
  std::string output;
  Index emptied = 0;
  Index source_bytes = 0;
  Index output_bytes = 0;
};

/// Collective. Copies a TensorRT-LLM checkpoint with some tensors emptied, as trtllm-prune does.
[[nodiscard]] StripSummary strip(const HostContext& context, const StripRequest& request);

}  // namespace shardpress
