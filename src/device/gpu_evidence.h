#pragma once

#include <string>

#include "base/file.h"

namespace shardpress {

struct GpuEvidence {
  /// Whether this process was given an NVIDIA GPU, or its machine has one that it may use.
  bool expected;
  /// The evidence, as a clause that can follow "because".
  std::string reason;
};

/// Looks for a GPU in the environment and the files below `root`. Asking CUDA would make every CPU
/// run load its libraries, and could not tell a missing GPU from a missing driver.
[[nodiscard]] GpuEvidence find_gpu_evidence(const Path& root);

}  // namespace shardpress
