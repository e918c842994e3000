#include "run/resources.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "base/strings.h"
#include "calibrate/expert_scores.h"
#include "output/output_folder.h"
#include "plan/calibration.h"
#include "resume/journal.h"
#include "resume/resumption.h"
#include "run/kept_files.h"
#include "run/quality_check.h"
#include "runtime/evaluation.h"
#include "stream/exported_files.h"

namespace shardpress {
namespace {

// Bytes of the host's memory, as measured.
constexpr Index kMaskingPerThread = 16'000'000;
constexpr Index kHdf5Bytes = 8'000'000;
constexpr Index kSnapshotBytes = 4'000'000;

// On the CPU, groups within a node save more on messages than they spend on repeated solves, if
// each has as many tokens as the others and many for each input.
bool keeps_groups_busy(const CalibrationBatches& batches, const Architecture& model, int groups) {
  constexpr Index kTokensPerInput = 10;
  std::vector<Index> tokens(groups);
  for (int group = 0; group < groups; ++group)
    tokens[group] = count_tokens(batches.share(group, groups).all);
  const Index least = std::ranges::min(tokens);
  return 33 * least >= 32 * std::ranges::max(tokens) &&
         std::ranges::all_of(model.blocks, [&](const BlockSpec& block) {
           return least >= kTokensPerInput * block.widest_input();
         });
}

// A group is a run of ranks that has its nodes to itself.
int groups_by_host(const std::vector<std::string>& hosts) {
  const std::size_t nodes = std::set(hosts.begin(), hosts.end()).size();
  const std::size_t each = hosts.size() / nodes;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    if (hosts.size() % nodes != 0 || hosts[rank] != hosts[rank / each * each]) return 1;
  }
  return std::gcd(static_cast<int>(nodes), kParts);
}

bool transposes(const StoredModel& model, const Plan& plan) {
  const auto in_file = [](const ExportedFile& file) {
    return std::ranges::any_of(file.tensors,
                               [](const auto& each) { return each.second.transposes; });
  };
  return model.checkpoint().transposes() ||
         (plan.exported && std::ranges::any_of(plan.exported->files, in_file));
}

MemoryEstimate most_needed(const Ranks& ranks,
                           const std::function<MemoryEstimate(int rank)>& estimate_of) {
  if (ranks.most) return ranks.most(estimate_of);
  MemoryEstimate most;
  for (int rank = 0; rank < ranks.size(); ++rank) most.raise_to(estimate_of(rank));
  return most;
}

bool is_same_disk(const Path& one, const Path& other) {
  struct stat first{};
  struct stat second{};
  return ::stat(nearest_existing(one).c_str(), &first) == 0 &&
         ::stat(nearest_existing(other).c_str(), &second) == 0 && first.st_dev == second.st_dev;
}

Index count_outputs(const Plan& plan) {
  Index tensors = 0;
  for (const PlannedShard& shard : plan.all_shards()) tensors += std::ssize(shard.tensors);
  return tensors;
}

// The plan's tensors and the layers' outcomes, which are held to the end. These figures and the
// next were measured on mixtures of 25,000 and 100,000 tensors.
Index record_bytes(const StoredModel& model, const Plan& plan) {
  constexpr Index kPerPlannedTensor = 750;
  constexpr Index kPerStreamedLayer = 200;
  constexpr Index kPerWalkedLayer = 700;
  Index planned = 0;
  for (const PlannedShard& shard : plan.all_shards()) {
    for (const PlannedTensor& tensor : shard.tensors) planned += 1 + std::ssize(tensor.parts);
  }
  return kPerPlannedTensor * planned +
         (plan.method.walks_blocks() ? kPerWalkedLayer : kPerStreamedLayer) *
             std::ssize(model.inventory().linears());
}

// What only the end takes: the text of the index, and beside it first the model's description for
// serving and then the report, as a JSON tree and as text. A walk has more to report of each layer.
Index listing_bytes(const StoredModel& model, const Plan& plan) {
  constexpr Index kPerStreamedTensor = 1800;
  constexpr Index kPerWalkedTensor = 2600;
  constexpr Index kPerOutputTensor = 150;
  return (plan.method.walks_blocks() ? kPerWalkedTensor : kPerStreamedTensor) *
             std::ssize(model.logical().tensors()) +
         kPerOutputTensor * count_outputs(plan);
}

}  // namespace

JobResources::JobResources(const Job& job, const StoredModel& model, const Plan& plan,
                           const Processor& processor, const SizeOptions* sizes)
    : job_(job),
      model_(model),
      plan_(plan),
      precision_(job.float32 ? Precision::kFloat32 : processor.fastest_precision()),
      streamed_(streamed_method(model, plan.method)) {
  if (plan.samples) {
    batches_ = make_calibration_batches(
        job, model, plan, processor.tile_sizes(model.architecture().hidden).batch_tokens);
    add_passes(processor, sizes);
  }
  if (!plan.scored_lengths.empty()) add_quality_pass(processor);
  if (!plan.method.walks_blocks()) return;
  static const CalibrationBatches kNoBatches;
  walk_.emplace(model, plan.method, plan.method.needs_calibration() ? batches_ : kNoBatches,
                [&](const LinearSpec& linear) { return plan.stored_bytes(model, linear); });
}

void JobResources::add_passes(const Processor& processor, const SizeOptions* sizes) {
  const auto position = [&processor, this](int rank, int ranks, int groups) {
    const int members = ranks / groups;
    return RankPosition{processor, precision_, rank % members, members, rank / members, groups};
  };
  if (plan_.generation) {
    passes_[WholePass::kGeneration] = [=, this](int rank, int ranks, int /*groups*/,
                                                WaveShape wave) {
      return generation_cost(position(rank, ranks, 1), model_.source(), plan_.generation.value(),
                             wave);
    };
  }
  if (job_.expert_pruning && job_.kept_experts.empty()) {
    passes_[WholePass::kExpertScores] = [=, this](int rank, int ranks, int groups, WaveShape wave) {
      return measuring_experts_cost(position(rank, ranks, groups), model_.source(), batches_, wave);
    };
  }
  if (sizes == nullptr || job_.survey_file) return;
  const SurveySamples samples(sizes->survey(), plan_.calibration_rows(), job_.samples,
                              longest_sample(batches_.all),
                              processor.tile_sizes(model_.architecture().hidden).batch_tokens);
  passes_[WholePass::kSizeSurvey] = [=](int rank, int ranks, int groups, WaveShape wave) {
    return size_survey_cost(position(rank, ranks, groups), sizes->survey(), samples, wave);
  };
}

// The job's own model stands in for the output. Both are opened anew, beside it.
void JobResources::add_quality_pass(const Processor& processor) {
  const Path opened = folder_to_check(OutputFolder::temp_folder_pattern(job_.output));
  const Index headers = header_bytes(model_.source()) + header_bytes(opened, count_outputs(plan_));
  passes_[WholePass::kQuality] = [&processor, headers, this](int rank, int ranks, int /*groups*/,
                                                             WaveShape wave) {
    PassCost cost = evaluation_cost({processor, precision_, rank, ranks, 0, 1},
                                    {&model_, &model_.source()}, plan_.scored_lengths, wave);
    cost.memory.host += headers;
    return cost;
  };
}

Index JobResources::steady_bytes(const Ranks& ranks) const {
  const Keeping& keeps = plan_.method.keeps;
  Index bytes = resting_bytes(ranks.processor, model_, count_tokens(batches_.all)) +
                record_bytes(model_, plan_) + (transposes(model_, plan_) ? kTransposingBytes : 0);
  if (keeps.masks || keeps.statistics || plan_.statistics || job_.survey_file) {
    bytes += kHdf5Bytes;
  } else if (plan_.samples) {
    bytes += kSnapshotBytes;
  }
  Index opening = header_bytes(model_);
  if (const Transformed* changes = model_.transformed()) {
    const int readers = ranks.processor.memory() ? kReadersOfExpert * ranks.processor.lanes() : 1;
    bytes += changes->held_bytes + std::max(ranks.threads, readers) * changes->thread_bytes;
  }
  for (const StoredModel* view = model_.earlier(); view != nullptr; view = view->earlier())
    opening += header_bytes(*view);
  // A decision opens the model anew, beside the draft, and a size's search does so twice more.
  if (job_.target_size) return bytes + 3 * opening;
  return bytes + (job_.expert_pruning || job_.generated_share > 0 ? opening : 0);
}

MemoryPlan JobResources::plan_walk(const Ranks& ranks, int groups, const Budget& budget) const {
  const Processor& processor = ranks.processor;
  const int members = ranks.size() / groups;
  WaveShape wanted = walk_ ? wanted_wave(model_.architecture(), ranks.size(), budget) : WaveShape();
  // Only one thread may read saved statistics.
  if (plan_.statistics && !budget.device) wanted.lanes = 1;
  MemoryEstimate streaming;
  if (streamed_ && !plan_.shards.empty())
    streaming = streaming_memory(plan_.as_streamed(model_, *streamed_, plan_.shards), processor,
                                 ranks.threads);
  if (job_.format->bitmask)
    streaming.raise_to({.host = kMaskingPerThread * std::min(ranks.threads, kMostPipelineThreads)});
  if (plan_.exported) {
    // A GGUF header is made from the tokenizer and a JSON tree of its vocabulary.
    constexpr Index kPerHeaderByte = 16;
    const Index vocabulary = kPerHeaderByte * std::ssize(plan_.exported->files.front().header);
    streaming.raise_to(
        {.host = exporting_bytes(ranks.threads) + header_bytes(model_) + vocabulary});
  }
  // The GEMM library keeps its memory when the walk is over.
  const Index ending = listing_bytes(model_, plan_) + (walk_ ? blas_bytes(processor) : 0);
  // The CPU's pool is given back by then, but a GPU's pinned memory may not be.
  if (processor.memory()) streaming.raise_to({.host = ending});
  const Index resting = steady_bytes(ranks);
  return plan_memory(budget, wanted, [&](WaveShape wave) {
    return most_needed(ranks, [&](int rank) {
      MemoryEstimate estimate = streaming;
      if (walk_)
        estimate.raise_to(
            walk_cost(*walk_,
                      {processor, precision_, rank % members, members, rank / members, groups},
                      wave)
                .memory);
      estimate.host += resting;
      estimate.start = resting + std::max(ending, plan_.samples ? plan_.samples->reading_bytes : 0);
      return estimate;
    });
  });
}

Arrangement JobResources::arrange_in(const Ranks& ranks, int groups, const Budget& budget) const {
  Arrangement arrangement{groups, plan_walk(ranks, groups, budget)};
  const Index steady = steady_bytes(ranks);
  for (const auto& pass : passes_) {
    const WaveShape wanted = wanted_wave(model_.source().architecture(), ranks.size(), budget);
    const MemoryPlan own = plan_memory(budget, wanted, [&](WaveShape wave) {
      return most_needed(ranks, [&](int rank) {
        return pass.second(rank, ranks.size(), groups, wave).memory += {.host = steady};
      });
    });
    arrangement.memory_plan.cover(own, budget);
    arrangement.pass_pools[pass.first] = own.pools;
  }
  return arrangement;
}

Arrangement JobResources::arrange(const Ranks& ranks, const Budget& budget) const {
  const int wanted = plan_.samples ? ranks.groups.value_or(groups_by_host(ranks.hosts)) : 1;
  if (plan_.samples && !ranks.groups && !ranks.processor.memory()) {
    for (int groups = std::gcd(ranks.size(), kParts); groups > wanted; groups /= 2) {
      if (!keeps_groups_busy(batches_, model_.architecture(), groups)) continue;
      Arrangement own = arrange_in(ranks, groups, budget);
      if (!own.memory_plan.shortfall && own.memory_plan.scratch == 0) return own;
    }
  }
  for (int groups = wanted;; groups /= 2) {
    Arrangement own = arrange_in(ranks, groups, budget);
    if (!own.memory_plan.shortfall || ranks.groups || groups == 1) return own;
  }
}

Index JobResources::disk_bytes() const {
  // Room for the run's records, and for each tensor's lines in them, a header and the index.
  constexpr Index kSlackBytes = Index{256} << 10;
  constexpr Index kSlackPerTensor = 1024;
  // A last pass keeps the shards that it reads until it is done.
  return plan_.tensor_bytes() + (job_.format->bitmask || plan_.exported ? plan_.shard_bytes() : 0) +
         plan_.side_files.carried_bytes + kSlackBytes + kept_bytes(model_, plan_.method) +
         kSlackPerTensor * std::ssize(model_.logical().tensors());
}

void JobResources::check_scratch(const Ranks& ranks, const std::string& host,
                                 const MemoryPlan& memory_plan, Log& log) const {
  const bool is_shared =
      !job_.output.empty() && is_same_disk(memory_plan.pools.samples.scratch, job_.output);
  check_scratch_space(memory_plan, is_shared ? ranks.size() : std::ranges::count(ranks.hosts, host),
                      is_shared ? disk_bytes() - OutputFolder::unfinished_bytes(job_.output) : 0,
                      log);
}

Index JobResources::spare_bytes(int ranks, const Path& scratch, Index scratch_bytes) const {
  const std::optional<Index> free = free_space(job_.output);
  if (!free) return std::numeric_limits<Index>::max();
  const Index committed =
      OutputFolder::unfinished_bytes(job_.output) - bytes_on_disk(journal_folder(job_.output));
  return *free - (disk_bytes() - committed) -
         (is_same_disk(scratch, job_.output) ? ranks * scratch_bytes : 0);
}

void check_groups(std::optional<int> groups, int ranks) {
  if (!groups || (*groups > 0 && kParts % *groups == 0 && ranks % *groups == 0)) return;
  std::vector<std::string> choices;
  for (int each = 1; each <= std::gcd(ranks, kParts); each *= 2)
    choices.push_back(std::to_string(each));
  throw InputError("--groups",
                   fmt::format("is {}, and must divide both the {} parts of the samples and the {}",
                               *groups, kParts, counted(ranks, "rank")),
                   choices.size() == 1 ? "leave it out"
                                       : "leave it out, or choose one of " + join(choices, ", "));
}

void check_output(const Job& job, const StoredModel& model, bool overwrite) {
  OutputFolder::check(job.output, model.checkpoint().folder(),
                      overwrite || holds_known_output(job.output));
  if (const auto& file = job.statistics ? job.statistics : job.survey_file)
    OutputFolder::check_spares(job.output, *file);
}

Path default_scratch(const Job& job) { return job.output / kRunFolder; }

}  // namespace shardpress
