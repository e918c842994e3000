#include "cli/strip.h"

#include <fmt/core.h>

#include "base/strings.h"

namespace shardpress {

void run(const StripRequest& request, const Context& context) {
  const StripSummary summary = strip(context.host(), request);
  context.print(fmt::format("wrote {}: emptied {}, which leaves {} of {}\n", summary.output,
                            counted(summary.emptied, "tensor"), format_bytes(summary.output_bytes),
                            format_bytes(summary.source_bytes)));
}

}  // namespace shardpress
