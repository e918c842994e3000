#pragma once

#include "runtime/executor.h"

namespace shardpress {

/// The routed experts run between a block's two stages, in `run_mixture`. Most blocks have nothing
/// in the second.
enum class Stage : std::uint8_t { kBeforeExperts, kAfterExperts };

/// How samples go through a block or an expert.
struct Walk {
  /// Null if no samples do, as when saved statistics stand in for them.
  BlockExecutor* executor = nullptr;
  TrackStores track;
  /// If false, the samples stop before the block's last site, unless the router comes after it.
  bool needs_output = true;
  CacheObserver* cache = nullptr;
  /// Called where a mixture's router reads the residual stream. May be null.
  std::function<void()> route;
  Stage stage = Stage::kBeforeExperts;
  CachedKv cached;

  [[nodiscard]] Walk after_experts() const {
    return {.executor = executor,
            .track = track,
            .needs_output = needs_output,
            .stage = Stage::kAfterExperts};
  }
};

/// Whether a walk needs what a block's routed experts give.
[[nodiscard]] inline bool needs_experts(const BlockSpec& block, bool needs_output) {
  return needs_output || block.has_late_sites();
}

/// The ops that come before the first site of a stage.
[[nodiscard]] std::span<const ValueOp> opening_of(const BlockSpec& block, Stage stage);

/// Must call `advance`, which takes the samples through the site as its weights then are. Only
/// attention can run a second time.
using SiteVisit = std::function<void(const Site& site, const std::function<void()>& advance)>;

/// Collective. The one walk through a stage of a block, for calibration, replay, surveys and
/// `eval`. Without `visit`, each site only advances.
void walk_block(const Block& block, const Walk& walk, const SiteVisit& visit = {});

}  // namespace shardpress
