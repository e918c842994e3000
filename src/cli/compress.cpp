#include "cli/compress.h"

#include <fmt/core.h>

#include "base/strings.h"
#include "cluster/launch.h"
#include "job/run.h"

namespace shardpress {

void run(const CompressArguments& arguments, const Context& context) {
  warn_of_idle_tasks(context.log);
  const RunSummary summary = run_job(context.worker, arguments.request,
                                     {.overwrite = arguments.overwrite,
                                      .threads = context.threads,
                                      .budget = context.placement.budget,
                                      .groups = context.placement.groups},
                                     context.log);
  if (summary.was_finished)
    return context.print(summary.output.string() + " is already finished, so nothing was done\n");
  context.print(fmt::format(
      "wrote {} in {}: {}, which is {:.0f}% of the source's {}\n", summary.output.string(),
      format_duration(summary.seconds), format_bytes(summary.output_bytes),
      100 * static_cast<double>(summary.output_bytes) / static_cast<double>(summary.source_bytes),
      format_bytes(summary.source_bytes)));
}

}  // namespace shardpress
