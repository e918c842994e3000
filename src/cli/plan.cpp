#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include "base/json.h"
#include "base/strings.h"
#include "cli/arguments.h"
#include "device/gpu_evidence.h"
#include "forecast/forecast.h"
#include "forecast/sbatch.h"

namespace shardpress {
namespace {

constexpr int kPlanVersion = 1;

Json if_any(Index bytes) { return bytes > 0 ? Json(bytes) : Json(); }

std::string forecast_json(const Forecast& forecast) {
  const MemoryPlan& memory_plan = forecast.arrangement.memory_plan;
  Json result{
      {"version", kPlanVersion},
      {"schemes", Json::array()},
      {"source_bytes", forecast.source_bytes},
      {"output_bytes", forecast.output_bytes},
      {"serving_degrees", forecast.serving_degrees ? Json(*forecast.serving_degrees) : Json()},
      {"serving_card_bytes", forecast.serving.card_bytes},
      {"serving_cache", nullptr},
      {"engines", by_key(forecast.engines)},
      {"ranks", forecast.ranks},
      {"ranks_per_node", forecast.ranks_per_node},
      {"threads", forecast.threads},
      {"groups", forecast.arrangement.groups},
      {"peak_memory_bytes", memory_plan.peak_memory},
      {"least_memory_bytes", memory_plan.least_memory},
      {"peak_device_bytes", if_any(memory_plan.peak_device_memory)},
      {"least_device_bytes", if_any(memory_plan.least_device_memory)},
      {"scratch_bytes", memory_plan.scratch},
      {"most_scratch_bytes", memory_plan.most_scratch},
      {"traffic_bytes", std::llround(forecast.time.traffic)},
      {"seconds", forecast.time.total()},
      {"smallest", nullptr}};
  for (const ModuleGroup& group : forecast.modules) {
    result["schemes"].push_back({{"modules", group.pattern},
                                 {"count", group.count},
                                 {"scheme", group.scheme ? Json(*group.scheme) : Json()},
                                 {"bytes", group.bytes}});
  }
  for (const auto& [name, seconds] : forecast.time.parts())
    result["phases"][std::string(name)] = seconds;
  const WorkCounts& counts = forecast.time.counts;
  result["counts"] = {{"launches", std::llround(counts.launches)},
                      {"product_flops", counts.product_flops},
                      {"solver_flops", counts.solver_flops},
                      {"transfer_bytes", std::llround(counts.transfer_bytes)},
                      {"traffic_bytes", std::llround(counts.traffic_bytes)}};
  for (const auto& [name, rate] : rate_keys()) result["rates"][name] = forecast.rates.*rate;
  if (const auto& cache = forecast.serving.cache) {
    result["serving_cache"] = {{"token_bytes", cache->token_bytes},
                               {"sequence_bytes", cache->sequence_bytes}};
  }
  if (const auto& smallest = forecast.smallest) {
    result["smallest"] = {{"ranks", smallest->ranks},
                          {"memory_bytes", smallest->memory},
                          {"device_bytes", if_any(smallest->device_memory)}};
  }
  return pretty(result);
}

std::string list_modules(const std::vector<ModuleGroup>& groups) {
  std::size_t width = 0;
  for (const ModuleGroup& group : groups) width = std::max(width, group.pattern.size());
  std::string text;
  for (const ModuleGroup& group : groups) {
    text += fmt::format("{:<{}} {:>6}  {:<12} {:>9}\n", group.pattern, width, group.count,
                        group.scheme.value_or("floats"), format_bytes(group.bytes));
  }
  return text;
}

std::string describe_time(const Forecast& forecast, const PlanArguments& arguments) {
  std::vector<std::string> shares;
  for (const auto& [name, seconds] : forecast.time.parts()) {
    const double percent = 100 * seconds / forecast.time.total();
    if (percent >= 1) shares.push_back(fmt::format("{} {:.0f}%", name, percent));
  }
  const char* basis = forecast.arrangement.memory_plan.peak_device_memory > 0
                          ? "rates assumed for an H100"
                          : "the cores' speed, and assumed disks and network";
  return fmt::format("about {} ({})\n{:<17}from {}{}", format_duration(forecast.time.total()),
                     join(shares, ", "), "",
                     arguments.rates.empty() ? "" : arguments.rates + ", and else from ", basis);
}

std::string forecast_text(const Forecast& forecast, const PlanArguments& arguments) {
  const MemoryPlan& memory_plan = forecast.arrangement.memory_plan;
  std::string text = list_modules(forecast.modules) + "\n";
  const auto line = [&](const char* label, const std::string& value) {
    text += fmt::format("{:<17}{}\n", label, value);
  };
  const auto memory = [](Index peak, Index least) {
    return fmt::format("{} a rank; works in {}", format_bytes(peak), format_bytes(least));
  };
  line("method", forecast.method);
  line("output", fmt::format("{}, from {}", format_bytes(forecast.output_bytes),
                             format_bytes(forecast.source_bytes)));
  if (forecast.serving_degrees)
    line("serving degrees", fmt::to_string(fmt::join(*forecast.serving_degrees, ", ")));
  line("serving memory", forecast.serving.describe_weights());
  if (forecast.serving.cache) line("serving cache", forecast.serving.describe_cache());
  line("engines", describe(forecast.engines));
  for (const std::string& note : forecast.notes) line("", note);
  line("allocation", fmt::format("{} of {} on {}, in {}", counted(forecast.ranks, "rank"),
                                 counted(forecast.threads, "thread"),
                                 counted(ceil_div(forecast.ranks, forecast.ranks_per_node), "node"),
                                 counted(forecast.arrangement.groups, "group")));
  line("memory", memory(memory_plan.peak_memory, memory_plan.least_memory));
  if (memory_plan.peak_device_memory > 0)
    line("GPU memory", memory(memory_plan.peak_device_memory, memory_plan.least_device_memory));
  line("scratch",
       (memory_plan.scratch > 0 ? format_bytes(memory_plan.scratch) + " a rank" : "none") +
           (memory_plan.most_scratch > memory_plan.scratch
                ? "; up to " + format_bytes(memory_plan.most_scratch) +
                      " on one, if all tokens go to one expert"
                : ""));
  line("traffic", format_bytes(std::llround(forecast.time.traffic)) + " between all ranks");
  line("time", describe_time(forecast, arguments));
  if (const auto& smallest = forecast.smallest) {
    line("smallest",
         fmt::format("{} with {}{}", counted(smallest->ranks, "rank"),
                     format_bytes(smallest->memory),
                     smallest->device_memory > 0
                         ? " and " + format_bytes(smallest->device_memory) + " on the GPU"
                         : ""));
  }
  return text;
}

std::vector<std::string> compress_arguments(const PlanArguments& arguments,
                                            const Forecast& forecast) {
  const JobRequest& request = arguments.job.request;
  const Placement& placement = arguments.placement;
  std::vector<std::string> words{"compress"};
  const auto add = [&](const char* flag, const std::string& value) {
    if (!value.empty()) words.insert(words.end(), {flag, value});
  };
  const auto text_of = [](const auto& number) { return number ? std::to_string(*number) : ""; };
  for (const std::string& path : {request.model, request.output}) {
    if (!path.empty()) words.push_back(path.starts_with('-') ? "./" + path : path);
  }
  add("--job", request.job);
  add("--calibration", request.calibration);
  add("--eval", request.eval);
  add("--engine", request.engine);
  for (const std::string& setting : request.settings) add("--set", setting);
  if (arguments.job.overwrite) words.emplace_back("--overwrite");
  add("--device", forecast.arrangement.memory_plan.peak_device_memory > 0 ? "cuda" : "cpu");
  add("--threads", std::to_string(forecast.threads));
  add("--groups", text_of(placement.groups));
  add("--memory", text_of(placement.budget.memory));
  add("--device-memory", text_of(placement.device_memory));
  add("--scratch", placement.budget.scratch);
  if (placement.timeout != kDefaultTimeout) add("--timeout", std::to_string(placement.timeout));
  return words;
}

std::string answer(const PlanArguments& arguments, Log& log) {
  const Placement& placement = arguments.placement;
  const Forecast forecast =
      forecast_job(arguments.job.request, arguments.job.overwrite,
                   {.ranks = arguments.ranks,
                    .ranks_per_node = arguments.ranks_per_node,
                    .has_gpus = placement.device == "cuda" ||
                                (placement.device == "auto" && find_gpu_evidence("/").expected),
                    .threads = placement.threads,
                    .groups = placement.groups,
                    .budget = placement.budget,
                    .device_memory = placement.device_memory,
                    .rates = arguments.rates},
                   log);
  if (!arguments.sbatch)
    return arguments.json ? forecast_json(forecast) : printable(forecast_text(forecast, arguments));
  if (!forecast.is_complete) {
    throw InputError("--sbatch",
                     "needs a job that can run, and this one lacks its output or its data",
                     "give OUTPUT, and --calibration FILE if the job is calibrated");
  }
  return write_sbatch(forecast, compress_arguments(arguments, forecast));
}

}  // namespace

void run(const PlanArguments& arguments, const Context& context) {
  const Cluster& cluster = context.worker.cluster;
  context.print(cluster.agreed(
      [&] { return cluster.is_root() ? answer(arguments, context.log) : std::string(); }));
}

}  // namespace shardpress
