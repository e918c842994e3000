#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "base/range.h"

namespace shardpress::cpu {

/// Host memory whose resident size is the most that was in use at one time, which a budget can be
/// planned on; malloc's depends on the order of the calls. Any thread may use it.
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { shed(); }

  /// Aligned to 64 bytes or more.
  [[nodiscard]] void* allocate(Index bytes);
  void release(void* memory) noexcept;
  /// Gives the system back what is idle.
  void shed() noexcept;

 private:
  using Idle = std::multimap<Index, void*>;

  void unmap(Idle::iterator block) noexcept;

  std::mutex mutex_;
  std::unordered_map<void*, Index> busy_;
  /// By size. Fresh pages cost about as much as the arithmetic on a small matrix.
  Idle idle_;
  Index busy_bytes_ = 0;
  Index idle_bytes_ = 0;
  Index peak_bytes_ = 0;
};

}  // namespace shardpress::cpu
