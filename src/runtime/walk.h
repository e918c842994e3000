#pragma once

#include "runtime/executor.h"

namespace shardpress {

/// How samples go through a block or an expert.
struct Walk {
  /// Both are null if no samples do, as when saved statistics stand in for them.
  BlockExecutor* executor = nullptr;
  ActivationStore* residual = nullptr;
  /// If false, the samples stop before the last site, unless the router comes after it.
  bool needs_output = true;
  CacheObserver* cache = nullptr;
  /// Called where a mixture's router reads the residual stream. May be null.
  std::function<void()> route;
};

/// Must call `advance` once, which takes the samples through the site as its weights then are.
using SiteVisit = std::function<void(const Site& site, const std::function<void()>& advance)>;

/// Collective. The one walk through a block, for calibration, replay, surveys and `eval`. Without
/// `visit`, each site only advances. The routed experts come afterwards, in `run_mixture`.
void walk_block(const Block& block, const Walk& walk, const SiteVisit& visit = {});

}  // namespace shardpress
