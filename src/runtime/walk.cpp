#include "runtime/walk.h"

namespace shardpress {

std::span<const ValueOp> opening_of(const BlockSpec& block, Stage stage) {
  if (stage == Stage::kBeforeExperts) return block.opening;
  return block.mixture ? block.mixture->after : std::span<const ValueOp>();
}

void walk_block(const Block& block, const Walk& walk, const SiteVisit& visit) {
  const BlockSpec& spec = *block.spec;
  const bool is_early = walk.stage == Stage::kBeforeExperts;
  if (!is_early && !needs_experts(spec, walk.needs_output)) return;
  const auto routes_before = [&](std::size_t site) {
    return walk.route && spec.mixture && spec.mixture->position == site;
  };
  if (walk.executor != nullptr) walk.executor->run(block, opening_of(spec, walk.stage), walk.track);
  const std::size_t end = is_early ? spec.early_sites() : spec.sites.size();
  for (std::size_t i = is_early ? 0 : spec.early_sites(); i < end; ++i) {
    if (routes_before(i)) walk.route();
    const bool is_needed = i + 1 < spec.sites.size() || walk.needs_output || routes_before(end);
    const auto advance = [&] {
      if (walk.executor != nullptr && is_needed && !spec.is_head)
        walk.executor->advance(block, spec.sites[i], walk.track,
                               {.cache = walk.cache, .cached = walk.cached});
    };
    visit ? visit(spec.sites[i], advance) : advance();
  }
  if (routes_before(end)) walk.route();
}

}  // namespace shardpress
