#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "base/range.h"

namespace shardpress::cpu {

/// A host allocator whose resident size never exceeds its peak use, so that a budget can rely on
/// it; malloc's depends on the order of the calls. Thread-safe.
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { shed(); }

  /// The result is aligned to 64 bytes or more.
  [[nodiscard]] void* allocate(Index bytes);
  void release(void* memory) noexcept;
  /// Returns the idle blocks to the system.
  void shed() noexcept;

 private:
  using Idle = std::multimap<Index, void*>;

  void unmap(Idle::iterator block) noexcept;

  std::mutex mutex_;
  std::unordered_map<void*, Index> busy_;
  /// Freed blocks, by size. Faulting in fresh pages costs as much as the work on a small matrix.
  Idle idle_;
  Index busy_bytes_ = 0;
  Index idle_bytes_ = 0;
  Index peak_bytes_ = 0;
};

}  // namespace shardpress::cpu
