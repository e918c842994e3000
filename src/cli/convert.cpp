#include "cli/convert.h"

#include <fmt/core.h>

#include "base/strings.h"

namespace shardpress {

void run(const ConvertRequest& request, const Context& context) {
  const Stopwatch watch;
  const ConvertSummary summary = convert(context.host(), request);
  context.print(fmt::format("wrote {} in {}: {} in {}, from the source's {}\n", request.output,
                            format_duration(watch.seconds()), format_bytes(summary.output_bytes),
                            counted(summary.shards, "file"), format_bytes(summary.source_bytes)));
}

}  // namespace shardpress
