#include "runtime/walk.h"

namespace shardpress {

void walk_block(const Block& block, const Walk& walk, const SiteVisit& visit) {
  const BlockSpec& spec = *block.spec;
  const auto routes_before = [&](std::size_t site) {
    return walk.route && spec.mixture && spec.mixture->position == site;
  };
  const std::size_t count = spec.sites.size();
  for (std::size_t i = 0; i < count; ++i) {
    if (routes_before(i)) walk.route();
    const bool is_needed = i + 1 < count || walk.needs_output || routes_before(count);
    const auto advance = [&] {
      if (walk.executor != nullptr && is_needed)
        walk.executor->advance(block, spec.sites[i], *walk.residual, {.cache = walk.cache});
    };
    visit ? visit(spec.sites[i], advance) : advance();
  }
  if (routes_before(count)) walk.route();
}

}  // namespace shardpress
