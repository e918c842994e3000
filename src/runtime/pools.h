#pragma once

#include <limits>
#include <memory>
#include "base/file.h"

namespace shardpress {

/// Bytes to be had, first come first served. Any thread may ask.
class Quota {
 public:
  struct GiveBack {
    Index bytes;
    void operator()(Quota* quota) const noexcept;
  };
  using Lease = std::unique_ptr<Quota, GiveBack>;

  /// A quota without limit.
  Quota() = default;
  explicit Quota(Index bytes) : bytes_(bytes) {}

  /// Null if too little is left. This must stay where it is while the lease lasts.
  [[nodiscard]] Lease take(Index bytes);
  /// The most that was taken at one time.
  [[nodiscard]] Index peak() const { return peak_; }

 private:
  Index bytes_ = std::numeric_limits<Index>::max();
  Index taken_ = 0;
  Index peak_ = 0;
};

/// Where activation stores may live, from the best place to the worst.
struct ActivationPool {
  Quota device;
  /// Used only beside a device with memory of its own.
  Quota host{0};
  Quota disk;
  Path scratch;
};

/// How many experts a rank takes from each wave, and how many of those it works on at once.
struct WaveShape {
  Index experts = 1;
  int lanes = 1;
};

/// The bytes that a rank's experts may take for their tokens in a wave.
struct WaveLoad {
  Index most = std::numeric_limits<Index>::max();
  /// The bytes of each token that has arrived, and its further bytes while its expert is worked on.
  Index per_token = 0;
  Index per_working_token = 0;
};

/// What the budgets leave for activations. None of it changes a result.
struct MemoryPools {
  ActivationPool samples;
  /// The pool for the tokens of a wave of experts.
  ActivationPool experts;
  WaveShape wave;
  WaveLoad load;
};

}  // namespace shardpress
