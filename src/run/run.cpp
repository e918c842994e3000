#include "run/run.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cluster/stop.h"
#include "output/publisher.h"
#include "plan/draft.h"
#include "report/model_card.h"
#include "report/quality.h"
#include "report/report.h"
#include "resume/resumption.h"
#include "run/block_walk.h"
#include "run/decisions.h"
#include "run/passes.h"
#include "run/quality_check.h"
#include "run/resources.h"
#include "runtime/checks.h"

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

// Collective.
RankWork stream_all(const HostContext& context, Backend& device, const StoredModel& model,
                    const Plan& plan, Journal& journal) {
  if (plan.shards.empty()) return {};
  StreamedResult result =
      stream_missing(context, device, plan.as_streamed(model, plan.method, plan.shards), journal);
  return {std::move(result.files), std::move(result.outcomes)};
}

// Collective. Returns the records of all the output's weights, which are then in the staging
// folder.
FileRecords finish_shards(const HostContext& context, const Job& job, const StoredModel& model,
                          Plan& plan, Journal& journal, Publisher& output, RankWork& work) {
  if (job.format->bitmask) return mask_output(context, job, model, output, plan);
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
  std::map<std::string, std::string> texts = plan.descriptions;
  texts.emplace(kIndexName, make_index(plan.shards));
  return texts;
}

void check_coverage(const Plan& plan, const FileRecords& files, const Path& folder) {
  for (const PlannedShard& shard : plan.all_shards()) {
    const auto record = files.find(shard.name);
    const Index bytes = std::ssize(shard.header()) + shard.tensor_bytes();
    if (record != files.end() && record->second.bytes == bytes) continue;
    throw RunError(folder / shard.name, "no rank committed this file as planned",
                   "check that all ranks run the same build, then run the job again");
  }
}

PrivateNames paths_of(const Job& job, const Path& scratch) {
  PrivateNames names;
  if (scratch != default_scratch(job)) names.add_path(scratch, "the scratch folder");
  for (const Path& file : job.input_files()) names.add_path(file);
  return names;
}

Index count_fallbacks(const RankWork& work) {
  return std::ranges::count_if(
             work.outcomes, [](const auto& layer) { return layer.fallback != Fallback::kNone; }) +
         std::ranges::count_if(work.experts,
                               [](const auto& expert) { return expert.borrowed > 0; });
}

/// A job from its draft to its published output. All is collective.
class JobRun {
 public:
  JobRun(Worker worker, const JobRequest& request, const RunOptions& options, Log& log)
      : worker_(worker),
        cluster_(worker.cluster),
        options_(options),
        log_(log),
        context_{cluster_, options.threads, log},
        asked_(read_job_for_output(context_, request, options.overwrite)),
        draft_(cluster_.agreed([&] { return std::make_unique<Draft>(asked_, log); })) {
    cluster_.together([&] {
      if (!cluster_.is_root()) return;
      inputs_.add(draft_->model.checkpoint());
      if (asked_.statistics) inputs_.add(*asked_.statistics);
      OutputFolder::wait_until_free(asked_.output);
      check_output(asked_, draft_->model, options.overwrite);
    });
    draft_->complete(cluster_, asked_, log);
    check_same_inputs(cluster_, draft_->model, draft_->plan.calibration_rows(),
                      draft_->plan.resolved_job + std::to_string(options.groups.value_or(0)));
  }

  [[nodiscard]] RunSummary run() {
    const Resumption resumption = resumption_of(asked_);
    if (resumption.is_finished()) return {.output = asked_.output, .was_finished = true};
    budget_ = settle_budget(worker_, options_.budget, default_scratch(asked_), log_);
    arrange(options_, log_);
    const int members = cluster_.size() / arrangement_.groups;
    const Cluster group = cluster_.split(cluster_.rank() / members);
    const Cluster data_parallel = cluster_.split(cluster_.rank() % members);
    const Worker grouped{group, worker_.device, worker_.precision, &data_parallel};
    if (arrangement_.groups > 1 && members > 1) worker_.device.join_group(group);
    const bool decides = draft_->sizes || resources_->passes().size() >
                                              resources_->passes().count(WholePass::kQuality);
    if ((decides || resources_->walk() != nullptr) &&
        !cluster_.all_equal(worker_.device.describe()))
      log_.warn("the ranks differ in processor or BLAS, so the bytes may depend on the rank count");
    std::optional<BlockWalk> walk;
    if (!decides) prepare_walk(grouped, walk);
    cluster_.together([] { stop_if_asked(); });

    Publisher output(context_, publication(), draft_->plan.file_names(), resources_->disk_bytes());
    announce();
    const Path folder = asked_.format->bitmask ? unmasked_folder(asked_.output)
                                               : OutputFolder::staging(asked_.output);
    History earlier = resumption.take_over(output, folder);
    const Path temp_folder = output.begin();
    record_job();
    Journal journal(cluster_, draft_->model, {asked_.output, temp_folder, folder},
                    resumption.start(), std::move(earlier));
    if (decides) {
      settle(decide(grouped, asked_, draft_->plan, arrangement_.pass_pools, journal, log_),
             journal);
      prepare_walk(grouped, walk);
    }
    return compress(grouped, walk, journal, output);
  }

 private:
  [[nodiscard]] Resumption resumption_of(const Job& job) const {
    return {context_,          job, draft_->model, draft_->plan, worker_.device.describe(),
            options_.overwrite};
  }

  void arrange(const RunOptions& options, Log& log) {
    resources_ = std::make_unique<JobResources>(draft_->job, draft_->model, draft_->plan,
                                                worker_.device, draft_->sizes.get());
    arrangement_ = fit(worker_, *resources_, options, budget_, log);
    worker_.precision = resources_->precision();
  }

  void prepare_walk(Worker grouped, std::optional<BlockWalk>& walk) const {
    if (resources_->walk() == nullptr) return;
    const MemoryPlan& memory_plan = arrangement_.memory_plan;
    walk.emplace(grouped, draft_->model, draft_->plan, resources_->walk()->batches,
                 memory_plan.pools,
                 std::bind_front(&JobResources::spare_bytes, resources_.get(), cluster_.size(),
                                 budget_.scratch, memory_plan.scratch),
                 log_);
  }

  [[nodiscard]] Publication publication() const {
    return {.output = asked_.output,
            .overwrite = options_.overwrite,
            .resumes = true,
            .input = asked_.model,
            .source = draft_->model.checkpoint().folder(),
            .side_files = draft_->plan.side_files,
            .spared = input_files_of(asked_, draft_->model, draft_->plan),
            .watch = inputs_,
            .private_names = cluster_.agreed([&] { return paths_of(asked_, budget_.scratch); })};
  }

  void announce() const {
    const int groups = arrangement_.groups;
    log_.info(fmt::format("compressing {} with {}", asked_.model,
                          describe_stages(asked_, draft_->plan.method)));
    log_.info(fmt::format("running on {} of {}{} ({})", counted(cluster_.size(), "rank"),
                          counted(options_.threads, "thread"),
                          groups > 1 ? fmt::format(" in {} groups", groups) : "",
                          worker_.device.describe()));
    if (cluster_.size() > 1) log_.record(Cluster::library() + " grants " + Cluster::thread_level());
  }

  void record_job() const {
    cluster_.together([&] {
      if (cluster_.is_root())
        write_file(OutputFolder::staged_record(asked_.output, kJobName), draft_->plan.resolved_job);
    });
  }

  /// Replaces the draft by the plan of the job as it is decided. The draft has given its warnings.
  void settle(Decided decided, Journal& journal) {
    Log silent(false);
    resources_.reset();
    draft_.reset();
    cluster_.together([&] { draft_ = std::make_unique<Draft>(decided.job, silent); });
    draft_->complete(cluster_, decided.job, silent);
    Plan& plan = draft_->plan;
    plan.findings = std::move(decided.findings);
    plan.size_survey = std::move(decided.size_survey);
    std::ranges::move(decided.notes, std::back_inserter(plan.notes));
    journal.follow(draft_->model);
    RunOptions in_same_groups = options_;
    in_same_groups.groups = arrangement_.groups;
    arrange(in_same_groups, silent);
    if (asked_.target_size) {
      log_.info("the size is met with " + plan.method.describe());
      resumption_of(draft_->job).drop_unplanned(journal.earlier(), journal.places().shards);
    }
    record_job();
  }

  [[nodiscard]] RunSummary compress(Worker grouped, std::optional<BlockWalk>& walk,
                                    Journal& journal, Publisher& output) {
    const Job& job = draft_->job;
    const StoredModel& model = draft_->model;
    Plan& plan = draft_->plan;
    PhaseClock clock(worker_.device, walk.has_value());
    clock.enter(Phase::kPrune);
    decide_sparsity(context_, model, [&] { return walk.value().survey(); }, journal, plan.method);
    RankWork work = walk ? walk->run(context_, journal, clock)
                         : stream_all(context_, worker_.device, model, plan, journal);
    worker_.device.shed_idle_memory();
    const FileRecords shards = finish_shards(context_, job, model, plan, journal, output, work);
    std::map<std::string, std::string> texts = texts_of(plan);
    Json quality;
    if (!plan.scored.empty()) {
      quality = check_quality(grouped.among_all(), job, plan,
                              {OutputFolder::staging(job.output), shards, texts, plan.config},
                              journal.places().temp_folder,
                              arrangement_.pass_pools.at(WholePass::kQuality), log_);
    }
    plan.findings["quality"] = quality.dump();
    cluster_.together([&] {
      if (cluster_.is_root()) texts[kCardName] = make_model_card(job, model, plan, quality);
    });
    journal.finish();
    work.earlier_runs = journal.earlier().runs;
    work.earlier_files = std::ssize(journal.earlier().shards);
    work.journal_seconds += journal.seconds();

    // It describes the model anew, and so comes before the peaks are read.
    const ServingMemory serving(job, model, plan);
    const std::vector<std::string> accounts =
        gather_accounts(worker_, options_.threads, budget_.memory.bytes, model, work);
    Advice advice;
    output.finish(
        shards, texts, plan.config,
        [&] {
          if (!plan.exported) check_coverage(plan, shards, OutputFolder::staging(job.output));
          advice = advise(job, model, plan, work.outcomes, worker_);
          return make_report(grouped, model, plan, work, accounts, watch_.seconds());
        },
        [&](const Json& report) {
          return make_report_page(report, advice, describe_stages(job, plan.method));
        });
    return {.output = job.output,
            .source_bytes = model.source().logical().stored_bytes(),
            .output_bytes = plan.tensor_bytes(),
            .seconds = watch_.seconds(),
            .worst = advice.worst.empty() ? std::nullopt : std::optional(advice.worst.front()),
            .quality = quality.is_null() ? "" : summarize_quality(quality),
            .fallbacks = count_fallbacks(work),
            .engines = plan.engines,
            .serving = serving,
            .notes = plan.notes,
            .left_behind = plan.side_files.left_behind};
  }

  Stopwatch watch_;
  Worker worker_;
  const Cluster& cluster_;
  const RunOptions& options_;
  Log& log_;
  HostContext context_;
  Job asked_;
  /// Once all is decided, it is the final plan.
  std::unique_ptr<Draft> draft_;
  FileWatch inputs_;
  Budget budget_;
  std::unique_ptr<JobResources> resources_;
  Arrangement arrangement_;
};

}  // namespace

RunSummary run_job(Worker worker, const JobRequest& request, const RunOptions& options, Log& log) {
  worker.cluster.together([&] { check_groups(options.groups, worker.cluster.size()); });
  return JobRun(worker, request, options, log).run();
}

}  // namespace shardpress
