#include <fmt/format.h>

#include "base/strings.h"
#include "cli/arguments.h"
#include "cluster/launch.h"
#include "output/output_folder.h"
#include "run/run.h"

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
    return context.show(summary.output.string() + " is already finished, so nothing was done\n");
  std::string text = fmt::format(
      "wrote {} in {}: {}, which is {:.0f}% of the source's {}\n", summary.output.string(),
      format_duration(summary.seconds), format_bytes(summary.output_bytes),
      100 * static_cast<double>(summary.output_bytes) / static_cast<double>(summary.source_bytes),
      format_bytes(summary.source_bytes));
  if (summary.worst) {
    text += fmt::format("largest error: {:.1f}%, in {}\n", 100 * summary.worst->error,
                        summary.worst->module);
  }
  if (!summary.quality.empty()) text += summary.quality + "\n";
  text += "engines: " + describe(summary.engines) + "\n";
  if (const std::optional<ServingMemory>& serving = summary.serving) {
    text += "serving: " + serving->describe_weights() +
            (serving->cache ? "; a KV cache of " + serving->describe_cache() : "") + "\n";
  }
  for (const std::string& note : summary.notes) text += note + "\n";
  if (!summary.left_behind.empty())
    text += "not copied: " + list_names(summary.left_behind) + " (the job key 'copy' adds files)\n";
  context.show(text + fmt::format("{} and {}; see {}\n", counted(summary.fallbacks, "fallback"),
                                  counted(std::ssize(context.log.warnings()), "warning"),
                                  (summary.output / kRunFolder / kPageName).string()));
}

}  // namespace shardpress
