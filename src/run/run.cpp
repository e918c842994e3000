#include "run/run.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cluster/stop.h"
#include "methods/prune/allocation.h"
#include "output/output_folder.h"
#include "output/source_guard.h"
#include "plan/resolve.h"
#include "plan/sparse_output.h"
#include "report/report_page.h"
#include "resume/continued_job.h"
#include "resume/resumption.h"
#include "run/block_walk.h"
#include "run/passes.h"
#include "run/resources.h"
#include "runtime/checks.h"
#include "runtime/footprint.h"

namespace shardpress {
namespace {

// Collective. Throws unless the job fits the budget and the scratch disk.
Arrangement fit(Worker worker, const JobResources& resources, const RunOptions& options,
                const Budget& budget, Log& log) {
  const Cluster& cluster = worker.cluster;
  const Ranks ranks{
      worker.device, options.threads, cluster.gather_text(Cluster::host()), options.groups,
      [&](const auto& estimate_of) { return most_of_ranks(cluster, estimate_of(cluster.rank())); }};
  Arrangement arrangement = resources.arrange(ranks, budget);
  const MemoryPlan& memory_plan = arrangement.memory_plan;
  cluster.together([&] {
    if (memory_plan.shortfall) throw InputError(*memory_plan.shortfall);
    resources.check_scratch(ranks, Cluster::host(), memory_plan, log);
  });
  if (arrangement.groups < options.groups.value_or(1))
    log.info("--groups has no effect on a job without samples");
  if (memory_plan.on_host > 0) {
    log.info(fmt::format("{} of a rank's activations do not fit its GPU, and live on the host",
                         format_bytes(memory_plan.on_host)));
  }
  if (memory_plan.scratch > 0) {
    log.info(fmt::format("about {} of a rank's activations do not fit in memory, and go to {}",
                         format_bytes(memory_plan.scratch), budget.scratch.string()));
  }
  return arrangement;
}

// Collective. Returns the side files' records, on rank 0.
FileRecords begin_output(const Cluster& cluster, const Job& job, const StoredModel& model,
                         const Plan& plan) {
  return cluster.agreed([&] {
    FileRecords files;
    if (!cluster.is_root()) return files;
    write_file(OutputFolder::staged_record(job.output, kJobName), plan.resolved_job);
    for (const std::string& name : plan.side_files.carried) {
      files[name] = copy_side_file(model.checkpoint().folder() / name,
                                   OutputFolder::staging(job.output) / name);
    }
    return files;
  });
}

// Collective.
RankWork stream_all(const HostContext& context, Backend& device, const StoredModel& model,
                    Plan& plan, Journal& journal) {
  if (plan.shards.empty()) return {};
  allocate_once(journal, plan.method, context.log,
                [&] { allocate_sparsity(context.cluster, model, {}, plan.method, context.log); });
  StreamedResult result =
      stream_missing(context, device, plan.as_streamed(model, plan.method, plan.shards), journal);
  return {std::move(result.files), std::move(result.outcomes)};
}

// Collective. Returns the records of all the output's weights, which are then in the staging
// folder.
FileRecords finish_shards(const HostContext& context, const Job& job, const StoredModel& model,
                          Plan& plan, Journal& journal, RankWork& work) {
  if (job.bitmask) {
    FileRecords shards = mask_output(context, job, model, journal.places().temp_folder, plan);
    context.cluster.together([&] {
      if (context.cluster.is_root())
        move_files(shards, journal.places().temp_folder, OutputFolder::staging(job.output));
    });
    return shards;
  }
  if (plan.exported) work.files = export_missing(context, *plan.exported, journal);
  FileRecords shards = gather_records(context.cluster, work.files);
  for (const auto& [name, shard] : journal.earlier().shards) shards.try_emplace(name, shard.file);
  if (!plan.exported) return shards;
  FileRecords exported;
  for (const ExportedFile& file : plan.exported->files) exported[file.name] = shards.at(file.name);
  return exported;
}

std::map<std::string, std::string> texts_of(const Plan& plan) {
  if (plan.exported) return plan.exported->texts;
  return {{kIndexName, make_index(plan.shards)}};
}

void check_coverage(const Plan& plan, const FileRecords& files, const Path& folder) {
  for (const ShardGroup& group : plan.shards) {
    for (const PlannedShard& shard : group) {
      const auto record = files.find(shard.name);
      const Index bytes = std::ssize(shard.header()) + shard.tensor_bytes();
      if (record != files.end() && record->second.bytes == bytes) continue;
      throw RunError(folder / shard.name, "no rank committed this file as planned",
                     "check that all ranks run the same build, then run the job again");
    }
  }
}

PrivateNames paths_of(const Job& job, const StoredModel& model, const Path& scratch) {
  PrivateNames names;
  if (scratch != default_scratch(job)) names.add_path(scratch, "the scratch folder");
  if (public_model_name(job.model) != job.model) names.add_path(job.model);
  names.add_path(model.checkpoint().folder());
  for (const Path& file : job.input_files()) names.add_path(file);
  return names;
}

void write_reports(const Job& job, const Plan& plan, Json report, const Advice& advice,
                   const PrivateNames& names) {
  conceal_in_report(report, names);
  write_file(OutputFolder::staged_record(job.output, kReportName), pretty(report));
  write_file(OutputFolder::staged_record(job.output, kPageName),
             make_report_page(report, advice, plan.method.describe()));
}

Index count_fallbacks(const RankWork& work) {
  return std::ranges::count_if(
             work.outcomes, [](const auto& layer) { return layer.fallback != Fallback::kNone; }) +
         std::ranges::count_if(work.experts,
                               [](const auto& expert) { return expert.borrowed > 0; });
}

}  // namespace

RunSummary run_job(Worker worker, const JobRequest& request, const RunOptions& options, Log& log) {
  const Stopwatch watch;
  const Cluster& cluster = worker.cluster;
  cluster.together([&] { check_groups(options.groups, cluster.size()); });
  const HostContext context{cluster, options.threads, log};
  const Job job = read_job_for_output(context, request, options.overwrite);
  const StoredModel model = cluster.agreed([&] { return open_source(job, log); });
  FileWatch inputs;
  cluster.together([&] {
    if (!cluster.is_root()) return;
    inputs.add(model.checkpoint());
    if (job.statistics) inputs.add(*job.statistics);
    OutputFolder::wait_until_free(job.output);
    check_output(job, model, options.overwrite);
  });
  Plan plan = cluster.agreed([&] { return make_plan(job, model, log); });
  check_same_inputs(cluster, model, plan.calibration_rows(),
                    plan.resolved_job + std::to_string(options.groups.value_or(0)));
  const Resumption resumption(context, job, model, plan, worker.device.describe(),
                              options.overwrite);
  if (resumption.is_finished()) return {.output = job.output, .was_finished = true};

  const JobResources resources(job, model, plan, worker.device);
  const Budget budget = settle_budget(worker, options.budget, default_scratch(job), log);
  const auto [groups, memory_plan] = fit(worker, resources, options, budget, log);
  worker.precision = resources.precision();

  const int members = cluster.size() / groups;
  const Cluster group = cluster.split(cluster.rank() / members);
  const Cluster data_parallel = cluster.split(cluster.rank() % members);
  const Worker grouped{group, worker.device, worker.precision, &data_parallel};
  std::optional<BlockWalk> walk;
  if (resources.walk() != nullptr) {
    if (!cluster.all_equal(worker.device.describe())) {
      log.warn("the ranks differ in processor or BLAS, so the bytes may depend on the rank count");
    }
    walk.emplace(grouped, model, plan, resources.walk()->batches, memory_plan.pools,
                 std::bind_front(&JobResources::spare_bytes, &resources, cluster.size(),
                                 budget.scratch, memory_plan.scratch),
                 log);
  }

  std::optional<OutputFolder> output;
  cluster.together([&] {
    stop_if_asked();
    if (!cluster.is_root()) return;
    check_inputs_are_spared(job, model, plan);
    output.emplace(job.output, options.overwrite, plan.file_names(), resources.disk_bytes(), log);
  });
  log.info(fmt::format("compressing {} with {}", job.model, plan.method.describe()));
  log.info(fmt::format("running on {} of {}{} ({})", counted(cluster.size(), "rank"),
                       counted(options.threads, "thread"),
                       groups > 1 ? fmt::format(" in {} groups", groups) : "",
                       worker.device.describe()));
  const Path staging = OutputFolder::staging(job.output);
  const Path folder = job.bitmask ? unmasked_folder(job.output) : staging;
  History earlier = resumption.take_over(output, folder);
  std::optional<Journal> journal;
  RunSummary summary{job.output, model.logical().stored_bytes()};
  try {
    const Path temp_folder = open_temp_folder(cluster, job.output, output, log);
    PrivateNames names = paths_of(job, model, budget.scratch);
    complete_private_names(cluster, job.output, names);
    FileRecords files = begin_output(cluster, job, model, plan);
    journal.emplace(cluster, model, JournalPlaces{job.output, temp_folder, folder},
                    resumption.start(), std::move(earlier));
    RankWork work = walk ? walk->run(context, *journal)
                         : stream_all(context, worker.device, model, plan, *journal);
    worker.device.shed_idle_memory();
    FileRecords shards = finish_shards(context, job, model, plan, *journal, work);
    journal->finish();
    work.earlier_runs = journal->earlier().runs;
    work.earlier_files = std::ssize(journal->earlier().shards);
    work.journal_seconds += journal->seconds();

    const std::vector<std::string> accounts =
        gather_accounts(worker, options.threads, budget.memory.bytes, model, work);
    cluster.together([&] {
      if (!output) return;
      inputs.check();
      if (!plan.exported) check_coverage(plan, shards, staging);
      const Advice advice = advise(job, model, plan, work.outcomes, worker);
      write_reports(
          job, plan,
          make_report(grouped, model, plan, work, accounts, log.warnings(), watch.seconds()),
          advice, names);
      if (!advice.worst.empty()) summary.worst = advice.worst.front();
      summary.fallbacks = count_fallbacks(work);
      files.merge(shards);
      output->publish(files, texts_of(plan), plan.config, names);
    });
  } catch (const std::exception&) {
    if (output) output->clear_temp_folders();
    throw;
  }
  summary.output_bytes = plan.tensor_bytes();
  summary.engines = plan.engines;
  summary.notes = plan.notes;
  summary.left_behind = plan.side_files.left_behind;
  summary.seconds = watch.seconds();
  return summary;
}

}  // namespace shardpress
