#include "base/limits.h"

#include <fmt/format.h>

#include <limits>

#include "base/error.h"

namespace shardpress {

static_assert(limits::kElements * 8 <= std::numeric_limits<Index>::max() / limits::kTensors);

void refuse_excess(const std::string& where, std::string_view subject, Index limit,
                   std::string_view unit, std::string_view remedy) {
  throw InputError(where, fmt::format("{} exceeds the limit of {} {}", subject, limit, unit),
                   fmt::format("{}; docs/limits.md lists the limits", remedy));
}

}  // namespace shardpress
