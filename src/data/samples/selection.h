#pragma once

#include <cstdint>
#include <map>

#include "data/samples/samples.h"

namespace shardpress {

/// Keeps `count` of the samples that pass by in file order, and holds no others.
///
/// Sample i gets a ticket, and the lowest tickets stay. For evaluation the ticket is i. For
/// calibration it is output i of SplitMix64, so a choice is the same on every platform and is part
/// of every larger choice with the same seed.
class SampleSelection {
 public:
  explicit SampleSelection(const SampleRequest& request) : request_(request) {}

  /// Whether the next sample would be kept. If not, `skip` can stand in for making it.
  [[nodiscard]] bool wants_next() const;
  void skip() { ++available_; }

  /// Cuts the sample to the length, or drops it if it has too few tokens for the purpose.
  void offer(Sample sample);

  /// Whether no later sample can be kept.
  [[nodiscard]] bool is_complete() const;

  /// Throws an `InputError` if no sample was usable.
  [[nodiscard]] Samples finish() &&;

 private:
  struct Kept {
    Index position = 0;
    Sample sample;
    bool cut = false;
  };

  [[nodiscard]] bool is_full() const;
  [[nodiscard]] std::uint64_t next_ticket() const;

  const SampleRequest& request_;
  std::map<std::uint64_t, Kept> kept_;
  Index available_ = 0;
  Index dropped_ = 0;
};

}  // namespace shardpress
