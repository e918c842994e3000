#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/strings.h"
#include "cli/arguments.h"

namespace shardpress {
namespace {

using selftest::Outcome;
using selftest::Rate;
using selftest::Results;

std::string results_json(const Results& results, const Context& context, bool quick) {
  Json report{{"device", context.worker.device.describe()},
              {"ranks", context.worker.cluster.size()},
              {"threads", context.threads},
              {"quick", quick},
              {"passed", results.failures().empty()}};
  for (const Outcome& check : results.checks) {
    report["checks"].push_back({{"name", check.name},
                                {"passed", check.passed},
                                {"detail", check.detail},
                                {"seconds", check.seconds},
                                {"failed_ranks", check.failed_ranks}});
  }
  for (const Rate& rate : results.rates) {
    report["rates"][rate.key] = nullptr;
    if (rate.by_rank.empty()) continue;
    report["rates"][rate.key] = std::ranges::min(rate.by_rank);
    report["rate_details"][rate.key] = {{"shape", rate.shape}, {"by_rank", rate.by_rank}};
  }
  return pretty(report);
}

std::string format_rate(double value, const std::string& unit) {
  const bool tera = value >= 1e12;
  return fmt::format("{:.2f} {}{}/s", value / (tera ? 1e12 : 1e9), tera ? "T" : "G", unit);
}

std::string rate_text(const Rate& rate) {
  const auto slowest = std::ranges::min_element(rate.by_rank);
  std::string text =
      fmt::format("  {:<22}{:>16}  {}", rate.label, format_rate(*slowest, rate.unit), rate.shape);
  if (rate.by_rank.size() > 1) {
    text += fmt::format(" (rank {}; the fastest has {})", slowest - rate.by_rank.begin(),
                        format_rate(std::ranges::max(rate.by_rank), rate.unit));
  }
  return text + "\n";
}

std::string results_text(const Results& results, const Context& context, bool quick) {
  const int ranks = context.worker.cluster.size();
  std::string text =
      fmt::format("{} of {} ({})\n\n", counted(ranks, "rank"), counted(context.threads, "thread"),
                  context.worker.device.describe());
  for (const Outcome& check : results.checks) {
    text +=
        fmt::format("{:<8}{:<35}{}\n", check.passed ? "ok" : "FAILED", check.name, check.detail);
  }
  text += fmt::format("\nrates{}{}\n", ranks > 1 ? " of the slowest rank, with all at work" : "",
                      quick ? ", which mean little at the sizes of --quick" : "");
  for (const Rate& rate : results.rates) {
    if (!rate.by_rank.empty()) text += rate_text(rate);
  }
  const std::size_t failed = results.failures().size();
  const std::string checks = counted(std::ssize(results.checks), "check");
  return text + (failed == 0 ? fmt::format("\nall {} passed\n", checks)
                             : fmt::format("\n{} of {} FAILED\n", failed, checks));
}

}  // namespace

void run(const SelftestArguments& arguments, const Context& context) {
  const Results results = selftest::run(context.worker, arguments.options, context.log);
  const bool quick = arguments.options.quick;
  context.print(arguments.json ? results_json(results, context, quick)
                               : results_text(results, context, quick));
  context.worker.cluster.together([&] {
    if (results.failures().empty()) return;
    throw RunError("selftest", "these checks failed: " + join(results.failures(), ", "),
                   "begin with the first, on which the others may depend; if it fails on other "
                   "nodes too, report it with this output");
  });
}

}  // namespace shardpress
