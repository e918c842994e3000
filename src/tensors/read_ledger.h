#pragma once

// Hashes of what is read from a checkpoint, taken in passing. With them a later run can tell
// whether the bytes that finished work rests on have changed, and no run pays for a pass of its
// own.

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/range.h"

namespace shardpress {

/// `count` reads of a tensor, each of `bytes`, that start `step` apart.
struct ReadRun {
  Index begin = 0;
  Index bytes = 0;
  Index step = 0;
  Index count = 1;
  /// The sum of the reads' `hash_of_read`.
  std::uint64_t hash = 0;

  friend auto operator<=>(const ReadRun&, const ReadRun&) = default;
};

/// What has been read of each tensor, by the tensor's name.
using Reads = std::map<std::string, std::vector<ReadRun>>;

/// `offset` is within the tensor, so it does not matter which file holds that.
[[nodiscard]] std::uint64_t hash_of_read(Index offset, std::span<const std::byte> bytes);

/// While one exists, no ledger notes what its thread reads.
class UnnotedReads {
 public:
  UnnotedReads();
  UnnotedReads(const UnnotedReads&) = delete;
  ~UnnotedReads();
};

/// Collects the hashes of reads. Any thread may use it.
class ReadLedger {
 public:
  void note(const std::string& tensor, Index offset, std::span<const std::byte> bytes);
  /// Removes and returns what has been noted of these tensors.
  [[nodiscard]] Reads take(const std::function<bool(const std::string& tensor)>& is_wanted);
  /// The seconds that all threads have spent on hashing.
  [[nodiscard]] double seconds() const;

 private:
  mutable std::mutex mutex_;
  Reads reads_;
  double seconds_ = 0;
};

}  // namespace shardpress
