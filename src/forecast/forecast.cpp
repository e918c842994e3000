#include "forecast/forecast.h"

#include <fmt/format.h>
#include <algorithm>
#include <filesystem>
#include <limits>
#include <map>
#include "base/strings.h"
#include "device/cpu/cpu_backend.h"
#include "device/gpu_shapes.h"
#include "models/tensor_names.h"
#include "output/output_folder.h"
#include "plan/draft.h"
#include "plan/serving.h"
#include "resume/resumption.h"

namespace shardpress {
namespace {

constexpr int kGpusPerNode = 8;
constexpr int kThreadsPerGpu = 8;
constexpr int kMostRanksTried = 256;
// Nine tenths of what an idle card of 80 GB has free.
constexpr Index kH100Budget = 75'000'000'000;

std::vector<ModuleGroup> group_modules(const StoredModel& model, const Plan& plan) {
  std::vector<ModuleGroup> groups;
  std::map<std::pair<std::string, std::optional<std::string>>, std::size_t> places;
  for (const LinearSpec* linear : model.inventory().linears()) {
    ModuleGroup own{without_numbers(linear->module)};
    if (const Quantization* quantization = plan.method.quantization_of(linear->module))
      own.scheme = quantization->scheme.name;
    const auto [place, is_new] = places.try_emplace({own.pattern, own.scheme}, groups.size());
    if (is_new) groups.push_back(std::move(own));
    ++groups[place->second].count;
    groups[place->second].bytes += plan.stored_bytes(model, *linear);
  }
  return groups;
}

std::optional<std::vector<Index>> degrees_of(const StoredModel& model, const Plan& plan) {
  std::vector<ServedLayer> layers;
  for (const LinearSpec* linear : model.inventory().linears()) {
    layers.push_back(
        {linear->module, linear->rows, linear->columns, plan.layout_of(linear->module)});
  }
  return serving_degrees(model.checkpoint().config(), layers, count_tensors(model.logical()));
}

std::vector<std::string> notes_of(const Draft& draft) {
  std::vector<std::string> notes = draft.plan.notes;
  if (draft.sizes && !draft.job.survey_file)
    notes.emplace_back("the schemes are a guess of the right size, which the survey will replace");
  if (const std::optional<Generation>& own = draft.plan.generation)
    notes.push_back(fmt::format("writing {} reads all weights {} times",
                                counted(own->samples, "sample"), own->length - 1));
  return notes;
}

std::vector<std::string> name_hosts(int ranks, int ranks_per_node) {
  std::vector<std::string> hosts;
  hosts.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts.push_back(std::to_string(rank / ranks_per_node));
  return hosts;
}

// In one group, since more only repeat the weights.
std::optional<Forecast::Smallest> find_smallest(const JobResources& resources, const Ranks& asked,
                                                const Budget& budget) {
  for (int count = 1; count <= kMostRanksTried; count += count < kGpusPerNode ? 1 : count) {
    const MemoryPlan memory_plan =
        resources.arrange({asked.processor, asked.threads, name_hosts(count, count), 1}, budget)
            .memory_plan;
    if (!memory_plan.shortfall)
      return {{count, memory_plan.least_memory, memory_plan.least_device_memory}};
  }
  return std::nullopt;
}

void check_scratch(const Job& job, const JobResources& resources, const Ranks& ranks,
                   const Path& scratch, const MemoryPlan& memory_plan, Log& log) {
  if (!scratch.empty() && !std::filesystem::is_directory(scratch)) {
    log.warn(
        scratch.string() +
        " is no folder on this machine, so its room is not checked; it must be one on every node");
  } else if (!scratch.empty() || !job.output.empty()) {
    resources.check_scratch(ranks, ranks.hosts.front(), memory_plan, log);
  }
}

}  // namespace

Forecast forecast_job(JobRequest request, bool overwrite, const Allocation& allocation, Log& log) {
  check_groups(allocation.groups, allocation.ranks);
  const Cluster lone;
  const int per_node = std::min(
      allocation.ranks,
      allocation.ranks_per_node.value_or(allocation.has_gpus ? kGpusPerNode : allocation.ranks));
  const int threads = allocation.threads.value_or(
      allocation.has_gpus ? kThreadsPerGpu : std::max(1, share_of_cores(lone) / per_node));
  const std::unique_ptr<Processor> processor =
      allocation.has_gpus ? imagine_gpu(allocation.device_memory.value_or(kH100Budget))
                          : make_cpu_backend(lone, threads);

  request.is_dry_run = true;
  const Job job = read_job_for_output({lone, threads, log}, request, overwrite);
  Draft draft(job, log);
  const StoredModel& model = draft.model;
  const Plan& plan = draft.plan;
  if (!job.output.empty()) check_output(job, model, overwrite);
  draft.complete(lone, job, log);
  if (!job.output.empty()) check_earlier_runs(job, model, plan, overwrite, log);
  const JobResources resources(draft.job, model, plan, *processor, draft.sizes.get());
  const Rates rates =
      find_rates({allocation.has_gpus, threads, resources.precision()}, allocation.rates, log);

  const Path& scratch = allocation.budget.scratch;
  const Budget budget{
      stated_memory(allocation.budget.memory.value_or(std::numeric_limits<Index>::max() / 2)),
      scratch.empty() ? default_scratch(job) : scratch, processor->memory(), processor->lanes()};
  const Ranks ranks{*processor, threads, name_hosts(allocation.ranks, per_node), allocation.groups};
  const Arrangement arrangement = resources.arrange(ranks, budget);
  const std::optional<Forecast::Smallest> smallest = find_smallest(resources, ranks, budget);
  if (const std::optional<InputError>& shortfall = arrangement.memory_plan.shortfall) {
    log.info(smallest
                 ? "these budgets are enough on " + counted(smallest->ranks, "rank") +
                       " in one group"
                 : fmt::format("these budgets are too small even on {} ranks", kMostRanksTried));
    throw InputError(*shortfall);
  }
  check_scratch(job, resources, ranks, scratch, arrangement.memory_plan, log);
  if (!job.output.empty())
    OutputFolder::check_room(job.output, plan.file_names(), resources.disk_bytes());

  return {
      .method = describe_stages(job, plan.method),
      .is_complete = !job.output.empty() && (!job.data.empty() || !plan.samples),
      .modules = group_modules(model, plan),
      .source_bytes = model.source().logical().stored_bytes(),
      .output_bytes = plan.tensor_bytes(),
      .serving_degrees = degrees_of(model, plan),
      .serving = {job, model, plan},
      .engines = plan.engines,
      .notes = notes_of(draft),
      .ranks = allocation.ranks,
      .ranks_per_node = per_node,
      .threads = threads,
      .arrangement = arrangement,
      .rates = rates,
      .time = estimate_time(model, plan, resources,
                            {allocation.ranks, per_node, threads, arrangement, *processor, rates}),
      .smallest = smallest};
}

}  // namespace shardpress
