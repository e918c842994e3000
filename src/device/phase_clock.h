#pragma once

#include <array>
#include <functional>
#include <string_view>
#include <vector>

#include "device/backend.h"

namespace shardpress {

enum class Phase : std::uint8_t {
  kEmbed,
  kRead,
  kStatistics,
  kForward,
  kPrune,
  kFactor,
  kSolve,
  kRound,
  kWrite,
  kSmooth,
  kCheck,
  kExchange,
  kExperts,
};
constexpr std::array<std::string_view, 13> kPhaseNames{
    "embed", "read",  "statistics", "forward", "prune",    "factor", "solve",
    "round", "write", "smooth",     "check",   "exchange", "experts"};

/// Times a run as the device lives it, without making the host wait for the device. Reading and
/// writing count only where the device is idle for them.
class PhaseClock {
 public:
  struct Times {
    std::array<double, kPhaseNames.size()> phases{};
    std::vector<double> blocks;
  };

  explicit PhaseClock(Backend& device, bool runs = true) : device_(device), runs_(runs) {}

  /// Ends the phase before. Reading begins a block.
  void enter(Phase phase) {
    if (!runs_) return;
    device_.annotate(kPhaseNames.at(static_cast<std::size_t>(phase)));
    entries_.push_back({phase, device_.mark()});
    if (watcher_) watcher_(kPhaseNames.at(static_cast<std::size_t>(phase)));
  }
  /// `watcher` gets the name of each phase that the host enters.
  void watch(std::function<void(std::string_view)> watcher) { watcher_ = std::move(watcher); }

  /// Ends the last phase, and waits for the device.
  [[nodiscard]] Times finish() const;

 private:
  struct Entry {
    Phase phase;
    Mark start;
  };

  Backend& device_;
  bool runs_;
  std::function<void(std::string_view)> watcher_;
  std::vector<Entry> entries_;
};

}  // namespace shardpress
