#pragma once

#include <limits>
#include <unordered_map>

#include "device/cuda/queue.h"

namespace shardpress::cuda {

/// Device memory within a budget, allocated and freed in stream order, so that neither call waits
/// for the GPU.
class DevicePool {
 public:
  DevicePool(int gpu, const Queue& queue);

  void set_budget(Index bytes) { usage_.budget = bytes; }
  [[nodiscard]] DeviceMemory usage() const { return usage_; }

  /// Returns null if `bytes` is 0.
  [[nodiscard]] void* allocate(Index bytes);
  void release(void* memory) noexcept;

 private:
  const Queue& queue_;
  DeviceMemory usage_{.budget = std::numeric_limits<Index>::max(), .used = 0, .peak = 0};
  std::unordered_map<void*, Index> sizes_;
};

}  // namespace shardpress::cuda
