#include "job/run.h"

#include <fmt/core.h>

#include "base/strings.h"
#include "compress/allocation.h"
#include "forward/checks.h"
#include "forward/footprint.h"
#include "job/arrangement.h"
#include "job/block_walk.h"
#include "job/output_folder.h"
#include "job/resolve.h"
#include "job/sparse_output.h"
#include "stream/streamed_compression.h"

namespace shardpress {
namespace {

// Collective. Throws unless the job fits the budget and the scratch disk.
Arrangement fit(Worker worker, const Needs& needs, const RunOptions& options, const Budget& budget,
                Log& log) {
  const Cluster& cluster = worker.cluster;
  const Ranks ranks{
      worker.device, options.threads, cluster.gather_text(Cluster::host()), options.groups,
      [&](const auto& demand_of) { return most_of_ranks(cluster, demand_of(cluster.rank())); }};
  Arrangement arrangement = needs.arrange(ranks, budget);
  const Allotment& allotment = arrangement.allotment;
  cluster.together([&] {
    if (allotment.shortfall) throw InputError(*allotment.shortfall);
    needs.check_scratch(ranks, Cluster::host(), allotment, log);
  });
  if (arrangement.groups < options.groups.value_or(1))
    log.info("--groups has no effect on a job without samples");
  if (allotment.on_host > 0) {
    log.info(fmt::format("{} of a rank's activations do not fit its GPU, and live on the host",
                         format_bytes(allotment.on_host)));
  }
  if (allotment.scratch > 0) {
    log.info(fmt::format("about {} of a rank's activations do not fit in memory, and go to {}",
                         format_bytes(allotment.scratch), budget.scratch.string()));
  }
  return arrangement;
}

// Collective. Returns the side files' records, on rank 0.
FileRecords begin_output(const Cluster& cluster, const Job& job, const StoredModel& model,
                         const Plan& plan, Log& log) {
  const Path staging = OutputFolder::staging(job.output);
  FileRecords files;
  cluster.together([&] {
    if (!std::filesystem::exists(staging)) {
      throw InputError(job.output, "is not the folder that rank 0 sees",
                       "choose an output folder on a file system that all nodes share");
    }
    if (!cluster.is_root()) return;
    log.keep_in(OutputFolder::staged_record(job.output, "log.txt"));
    write_file(OutputFolder::staged_record(job.output, "job.json"), plan.resolved_job);
    for (const std::string& name : plan.side_files.carried) {
      files[name] = copy_side_file(model.checkpoint().folder() / name, staging / name);
    }
    if (job.bitmask) std::filesystem::create_directory(unmasked_folder(staging));
  });
  return files;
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

}  // namespace

RunSummary run_job(Worker worker, const JobRequest& request, const RunOptions& options, Log& log) {
  const Stopwatch watch;
  const Cluster& cluster = worker.cluster;
  cluster.together([&] { check_groups(options.groups, cluster.size()); });
  const Job job = cluster.agreed([&] { return read_job(request); });
  const StoredModel model = cluster.agreed([&] { return open_source(job, log); });
  cluster.together([&] {
    if (cluster.is_root()) check_output(job, model, options.overwrite);
  });
  Plan plan = cluster.agreed([&] { return make_plan(job, model, log); });
  check_same_inputs(cluster, model, plan.calibration_rows(),
                    plan.resolved_job + std::to_string(options.groups.value_or(0)));
  const Needs needs(job, model, plan, worker.device);
  const Budget budget = settle_budget(worker, options.budget, default_scratch(job), log);
  const auto [groups, allotment] = fit(worker, needs, options, budget, log);
  worker.precision = needs.precision();

  const int members = cluster.size() / groups;
  const Cluster group = cluster.split(cluster.rank() / members);
  const Cluster counterparts = cluster.split(cluster.rank() % members);
  const Worker grouped{group, worker.device, worker.precision, &counterparts};
  std::optional<BlockWalk> walk;
  if (needs.walk() != nullptr) {
    if (!cluster.all_equal(worker.device.describe())) {
      log.warn("the ranks differ in processor or BLAS, so the bytes may depend on the rank count");
    }
    walk.emplace(grouped, job, model, plan, needs.walk()->batches, allotment.rooms, log);
  }

  std::optional<OutputFolder> output;
  cluster.together([&] {
    if (!cluster.is_root()) return;
    output.emplace(job.output, options.overwrite, plan.file_names(), needs.disk_bytes());
  });
  log.info(fmt::format("compressing {} with {}", job.model, plan.method.describe()));
  log.info(fmt::format("running on {} of {}{} ({})", counted(cluster.size(), "rank"),
                       counted(options.threads, "thread"),
                       groups > 1 ? fmt::format(" in {} groups", groups) : "",
                       worker.device.describe()));
  const Crew crew{cluster, options.threads, log};
  const Path staging = OutputFolder::staging(job.output);
  const Path folder = job.bitmask ? unmasked_folder(staging) : staging;
  FileRecords files;
  FileRecords shards;
  RankWork work;
  try {
    files = begin_output(cluster, job, model, plan, log);
    if (walk) {
      work = walk->run(crew, folder);
    } else {
      allocate_sparsity(cluster, model, {}, plan.method, log);
      StreamedResult result = stream_shards(
          crew, worker.device, plan.as_streamed(model, plan.method, plan.shards), folder);
      work = {std::move(result.files), std::move(result.outcomes)};
    }
    worker.device.shed_idle_memory();
    shards = job.bitmask ? mask_output(crew, job, model, staging, plan)
                         : gather_records(cluster, work.files);
  } catch (const std::exception&) {
    if (output) output->discard();
    throw;
  }

  const std::vector<std::string> accounts =
      gather_accounts(worker, options.threads, budget.memory.bytes, model, work);
  cluster.together([&] {
    if (!output) return;
    check_coverage(plan, shards, staging);
    write_file(OutputFolder::staged_record(job.output, "report.json"),
               make_report(grouped, model, plan, work, accounts, log.warnings(), watch.seconds()));
    files.merge(shards);
    files[kIndexName] = write_file(staging / kIndexName, make_index(plan.shards));
    files[kConfigName] = write_file(staging / kConfigName, plan.config);
    output->publish(files);
  });
  return {job.output, model.logical().stored_bytes(), plan.tensor_bytes(), watch.seconds()};
}

}  // namespace shardpress
