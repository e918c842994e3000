#include "forecast/time_estimate.h"

#include <algorithm>
#include <numeric>
#include "methods/solver/shared_cholesky.h"

namespace shardpress {
namespace {

// What kernels cost for each value, as multiples of the one that `values_per_second` times.
constexpr double kNormalizing = 3;
constexpr double kActivating = 4;
constexpr double kObserving = 3;
constexpr double kReordering = 12;
constexpr double kRounding = 10;
constexpr double kPruning = 30;
constexpr double kCompensating = 30;
constexpr double kSearching = 300;
constexpr double kDispatching = 8;
constexpr double kAwqTrials = 11;

constexpr double kFloatBytes = 4;

double real(Index count) { return static_cast<double>(count); }

struct Tokens {
  double fitted = 0;
  double held_out = 0;
  /// The pairs of a query and a key.
  double pairs = 0;

  [[nodiscard]] double all() const { return fitted + held_out; }
};

// The work of one block or expert, on ranks that share its matrices.
class BlockCosts {
 public:
  BlockCosts(const WalkShape& walk, const TimeSetting& setting, const RankPosition& position,
             Tokens tokens)
      : walk_(walk),
        method_(walk.method),
        rates_(setting.rates),
        position_(position),
        sharding_(position, walk.model),
        tokens_(tokens),
        link_(position.ranks <= setting.ranks_per_node ? rates_.link_bytes_per_second
                                                       : rates_.network_bytes_per_second),
        between_groups_(setting.ranks <= setting.ranks_per_node ? rates_.link_bytes_per_second
                                                                : rates_.network_bytes_per_second) {
  }

  /// `onwards` is the share of such blocks whose output is needed.
  [[nodiscard]] TimeEstimate of(const BlockSpec& block, double onwards) const {
    const double surveys = std::ranges::any_of(method_.prunings(), &Pruning::needs_survey) ? 1 : 0;
    const double looks = surveys + (method_.smoothing ? 1 : 0);
    const double again = method_.inputs == Inputs::kBlock ? onwards : 0;
    const double twins = method_.correction ? 1 : 0;
    TimeEstimate effort;
    for (const Site site : block.sites()) {
      effort.add(advance(block, site),
                 twins + (site == kMlpOutput ? onwards * (1 + surveys) : 1 + looks + again));
      effort.add(observe(block, site, false), looks);
      effort.add(compress(block, site), 1);
    }
    return effort;
  }

 private:
  // On the rank that has most.
  [[nodiscard]] double rows(const BlockSpec& block, Site site) const {
    const std::vector<Partition> partitions = sharding_.linears(block, site);
    Index most = 0;
    for (int rank = 0; rank < position_.ranks; ++rank) {
      Index own = 0;
      for (const Partition& each : partitions) own += each.of(rank).size();
      most = std::max(most, own);
    }
    return real(most);
  }

  [[nodiscard]] double passes(double values) const { return values / rates_.values_per_second; }

  // Every rank gets the others' part of these bytes, on a GPU while it computes for `hidden`
  // seconds.
  void gather(double bytes, double hidden, TimeEstimate& effort) const {
    const double received = bytes * (position_.ranks - 1) / position_.ranks;
    effort.traffic += received * position_.ranks * position_.groups;
    if (position_.ranks > 1)
      effort[Task::kExchange] +=
          std::max(0.0, bytes / link_ - (position_.processor.memory() ? hidden : 0));
  }

  void visit_inputs(const BlockSpec& block, Site site, Task task, double seconds,
                    TimeEstimate& effort) const {
    const double values = real(block.linears[site].front().columns) * tokens_.all();
    const bool is_normalized = block.norms_before[site].has_value();
    gather(values * (is_normalized ? kFloatBytes : real(bytes_per_value(position_.precision))),
           seconds, effort);
    effort[task] += seconds + (is_normalized ? passes(kNormalizing * values) : 0);
  }

  [[nodiscard]] TimeEstimate advance(const BlockSpec& block, Site site) const {
    const Architecture& model = walk_.model;
    const double outputs = rows(block, site) * tokens_.all();
    TimeEstimate effort;
    visit_inputs(block, site, Task::kForward,
                 2 * outputs * real(block.linears[site].front().columns) / rates_.gemm_flops,
                 effort);
    effort[Task::kForward] +=
        passes((site == kMlpOutput || site == kAttentionOutput ? 1 : kActivating) * outputs);
    if (site == (block.has(kCacheLatent) ? kCacheLatent : kAttentionInput)) {
      const double features =
          real(sharding_.query_heads(0).size() * (model.head_size + model.value_size));
      effort[Task::kForward] += 2 * features * tokens_.pairs / rates_.attention_flops;
      gather(outputs * kFloatBytes, 0, effort);
    }
    return effort;
  }

  [[nodiscard]] TimeEstimate observe(const BlockSpec& block, Site site, bool with_hessian) const {
    const double columns = real(block.linears[site].front().columns);
    TimeEstimate effort;
    effort[Task::kStatistics] = passes(kObserving * columns * tokens_.all() / position_.ranks);
    if (!with_hessian) {
      if (block.norms_before[site]) visit_inputs(block, site, Task::kStatistics, 0, effort);
      return effort;
    }
    const double triangle =
        columns * (columns + real(sharding_.tile_sizes().hessian_rows)) / 2 / position_.ranks;
    visit_inputs(block, site, Task::kStatistics, 2 * triangle * tokens_.fitted / rates_.gemm_flops,
                 effort);
    effort[Task::kStatistics] +=
        passes(kReordering * columns * columns + (block.is_expert() ? 0 : 2 * kParts * triangle));
    gather(columns * columns * kFloatBytes, 0, effort);
    // The first group's parts come already added.
    const int parts = kParts - kParts / position_.groups;
    effort[Task::kExchange] += parts * triangle * kFloatBytes / between_groups_;
    effort.traffic +=
        (parts + 1) * triangle * kFloatBytes * position_.ranks * (position_.groups - 1);
    return effort;
  }

  [[nodiscard]] TimeEstimate factor(const BlockSpec& block, Index size) const {
    const double entries = real(size * size);
    const bool is_shared =
        !block.is_expert() && is_factored_in_strips(size, sharding_.tile_sizes().panel_rows);
    TimeEstimate effort;
    effort[Task::kFactor] =
        (entries * real(size) / 3 / rates_.factor_flops + passes(kReordering * entries)) /
            (is_shared ? position_.ranks : 1) +
        real(size) / rates_.columns_per_second;
    if (is_shared) gather(entries * kFloatBytes, 0, effort);
    return effort;
  }

  // For `rows` rows of one layer.
  [[nodiscard]] double solve_seconds(const LinearSpec& linear, double rows) const {
    const double columns = real(linear.columns);
    const double weights = rows * columns;
    const double triangular = weights * columns / rates_.solver_flops;
    const double solving =
        triangular + passes(kCompensating * weights) + columns / rates_.columns_per_second;
    const double checking = 4 * weights * tokens_.held_out / rates_.gemm_flops;
    const auto descending = [&](Index count) {
      return count > 0 ? real(count) * (solving + triangular) + checking : 0;
    };
    double seconds = method_.needs_hessian(linear.module) ? 2.4 * triangular : 0;
    if (method_.needs_input_statistics(linear.module)) seconds += passes(kRounding * weights);
    if (method_.smoothing && method_.smoothing->rule == Smoothing::Rule::kAwq)
      seconds += passes(kAwqTrials * kRounding * weights);
    if (method_.corrects(linear.module))
      seconds +=
          2 * weights * tokens_.fitted / rates_.gemm_flops + 2 * (triangular + solving) + checking;
    if (const Pruning* pruning = method_.pruning_of(linear.module)) {
      seconds += passes(kPruning * weights) +
                 (pruning->rule == Pruning::Rule::kSparseGpt ? 2 * solving : 0) +
                 descending(pruning->passes);
    }
    if (const Quantization* quantization = method_.quantization_of(linear.module)) {
      const double fitting =
          passes(kRounding * weights) + (quantization->needs_factor() ? solving : 0);
      seconds += (quantization->is_refined() && walk_.batches.any_held_out ? 2 : 1) * fitting +
                 descending(quantization->passes);
      if (quantization->scales != Scales::kMinMax)
        seconds +=
            passes((quantization->scales == Scales::kHessian ? 4 : 1) * kSearching * weights);
    }
    return seconds;
  }

  [[nodiscard]] TimeEstimate compress(const BlockSpec& block, Site site) const {
    const std::vector<LinearSpec>& layers = block.linears[site];
    const auto any = [&](auto asks) {
      return std::ranges::any_of(
          layers, [&](const LinearSpec& each) { return (method_.*asks)(each.module); });
    };
    TimeEstimate effort;
    if (any(&Method::needs_input_statistics))
      effort = observe(block, site, any(&Method::needs_hessian));
    if (any(&Method::solves)) effort.add(factor(block, layers.front().columns), 1);
    double all_rows = 0;
    for (const LinearSpec& linear : layers) all_rows += real(linear.rows);
    for (const LinearSpec& linear : layers)
      effort[Task::kSolve] +=
          solve_seconds(linear, rows(block, site) * real(linear.rows) / all_rows);
    return effort;
  }

  const WalkShape& walk_;
  const Method& method_;
  const Rates& rates_;
  RankPosition position_;
  Sharding sharding_;
  Tokens tokens_;
  double link_;
  double between_groups_;
};

// Of the group that has most.
Tokens count_busiest(const WalkShape& walk, int groups) {
  std::vector<Tokens> tokens(groups);
  const Index window = walk.model.blocks.back().window;
  for (Index i = 0; i < std::ssize(walk.batches.all); ++i) {
    const Batch& batch = walk.batches.all[i];
    Tokens& own = tokens[batch.part * groups / kParts];
    (i < walk.batches.fitted_count ? own.fitted : own.held_out) += real(batch.size());
    for (const Range sample : batch.samples) {
      own.pairs +=
          real(sample.size() * (window > 0 ? std::min(2 * window, sample.size()) : sample.size())) /
          2;
    }
  }
  return std::ranges::max(tokens, {}, &Tokens::all);
}

double read_seconds(const StoredModel& model, const BlockSpec& block, const Rates& rates) {
  double seconds = 0;
  for (const std::vector<LinearSpec>& site : block.linears) {
    for (const LinearSpec& linear : site) {
      const LogicalTensor& weight = model.logical().tensors().at(linear.weight());
      seconds += real(weight.quantized ? weight.stored_bytes : weight.bytes()) /
                     rates.read_bytes_per_second +
                 real(weight.elements()) / rates.decoded_per_second;
    }
  }
  return seconds;
}

// A GPU's next weights are read while it works.
void add_reading(double seconds, const TimeSetting& setting, TimeEstimate& effort) {
  effort[Task::kRead] += std::max(0.0, seconds - (setting.processor.memory() ? effort.total() : 0));
}

TimeEstimate experts_effort(const StoredModel& model, const WalkShape& walk,
                            const TimeSetting& setting, const RankPosition& position,
                            double onwards) {
  const MixtureSpec& mixture = *walk.model.mixture();
  const Rates& rates = setting.rates;
  const double experts = real(std::ssize(mixture.experts));
  const Tokens all = count_busiest(walk, 1);
  const double share = mixture.rule.top_k / experts;
  const BlockCosts costs(walk, setting, position.alone(),
                         {all.fitted * share, all.held_out * share});
  const double flows =
      1 + (walk.method.inputs == Inputs::kBlock ? 1 : 0) + (walk.method.correction ? 2 : 0);
  const double values = flows * (1 + onwards) * all.all() * share * real(walk.model.hidden);
  const double bytes =
      values * real(bytes_per_value(position.precision)) * (setting.ranks - 1) / setting.ranks;
  const double link = setting.ranks <= setting.ranks_per_node ? rates.link_bytes_per_second
                                                              : rates.network_bytes_per_second;
  const double busiest = real(ceil_div(std::ssize(mixture.experts), setting.ranks)) / experts;
  TimeEstimate effort;
  for (const auto& [expert, count] : walk.kinds.experts) {
    TimeEstimate each = costs.of(*expert, onwards);
    add_reading(read_seconds(model, *expert, rates), setting, each);
    each[Task::kExchange] += kDispatching * values / rates.values_per_second + bytes / link;
    effort.add(each, real(count) * busiest);
    effort.traffic += real(count) * bytes;
  }
  return effort;
}

// Streams that do not fit are gone through several times in a block, and again for each wave.
double spill_seconds(const WalkShape& walk, const TimeSetting& setting) {
  constexpr double kVisits = 6;
  constexpr double kExpertVisits = 4;
  const MemoryPlan& memory_plan = setting.arrangement.memory_plan;
  const MixtureSpec* mixture = walk.model.mixture();
  const Index waves = mixture != nullptr ? ceil_div(std::ssize(mixture->experts),
                                                    memory_plan.pools.wave.experts * setting.ranks)
                                         : 0;
  const Rates& rates = setting.rates;
  return real(std::ssize(walk.model.blocks)) *
         ((kVisits + real(waves)) * (real(memory_plan.on_host) / rates.transfer_bytes_per_second +
                                     real(memory_plan.on_disk) / rates.read_bytes_per_second) +
          kExpertVisits * real(waves * (memory_plan.scratch - memory_plan.on_disk)) /
              rates.read_bytes_per_second);
}

TimeEstimate walk_effort(const StoredModel& model, const Plan& plan, const JobResources& resources,
                         const TimeSetting& setting) {
  const WalkShape& walk = *resources.walk();
  const int groups = setting.arrangement.groups;
  const RankPosition position{
      setting.processor, resources.precision(), 0, setting.ranks / groups, 0, groups};
  const Tokens tokens = count_busiest(walk, groups);
  const BlockCosts costs(walk, setting, position, tokens);
  const double onwards = 1 - 1 / real(std::ssize(walk.model.blocks));
  TimeEstimate effort;
  for (const auto& [block, count] : walk.kinds.blocks) {
    TimeEstimate each = costs.of(*block, onwards);
    const double inputs = tokens.all() * real(walk.model.hidden);
    if (block->mixture) {
      each[Task::kForward] += 2 * inputs * real(std::ssize(block->experts())) / position.ranks /
                                  setting.rates.gemm_flops +
                              kDispatching * inputs / setting.rates.values_per_second;
      each.traffic += inputs * kFloatBytes * (position.ranks - 1) * groups;
    }
    add_reading(read_seconds(model, *block, setting.rates) / position.ranks, setting, each);
    effort.add(each, real(count));
  }
  if (!walk.kinds.experts.empty())
    effort.add(experts_effort(model, walk, setting, position, onwards), 1);
  effort[Task::kSpill] += spill_seconds(walk, setting);

  // A block's files have few writers, and a GPU goes on meanwhile.
  const double bytes = real(plan.tensor_bytes());
  effort.traffic += bytes * (setting.ranks - 1) / setting.ranks;
  effort[Task::kWrite] += std::max(0.0, bytes / setting.rates.write_bytes_per_second -
                                            (setting.processor.memory() ? effort.total() : 0));
  return effort;
}

// Threads read and compress while one writes, so the slower of the two sets the pace.
TimeEstimate stream_effort(const StoredModel& model, const Plan& plan, const TimeSetting& setting) {
  const Rates& rates = setting.rates;
  double weights = 0;
  double passes = 0;
  for (const LinearSpec* linear : model.inventory().linears()) {
    const double size = real(linear->rows * linear->columns);
    if (plan.method.changes(linear->module)) weights += size;
    if (plan.method.pruning_of(linear->module) != nullptr) passes += kPruning * size;
    const Quantization* quantization = plan.method.quantization_of(linear->module);
    if (quantization == nullptr) continue;
    const WeightFormat& format = quantization->scheme.weights;
    passes += (format.grid.floating ? 2 : 1) * kRounding * size;
    if (format.spans_siblings()) weights += size;
  }
  Index files = 0;
  if (plan.exported) files += std::ssize(plan.exported->files);
  for (const ShardGroup& group : plan.shards) files += std::ssize(group);
  const double share = real(ceil_div(files, setting.ranks)) / real(files);
  TimeEstimate effort;
  effort[Task::kRead] =
      share * (real(model.logical().stored_bytes()) / rates.read_bytes_per_second +
               weights / rates.decoded_per_second);
  effort[Task::kSolve] = share * passes / rates.values_per_second;
  effort[Task::kWrite] = std::max(
      0.0, share * real(plan.tensor_bytes()) / rates.write_bytes_per_second - effort.total());
  return effort;
}

}  // namespace

void TimeEstimate::add(const TimeEstimate& other, double times) {
  for (std::size_t i = 0; i < seconds.size(); ++i) seconds[i] += times * other.seconds[i];
  traffic += times * other.traffic;
}

double TimeEstimate::total() const { return std::reduce(seconds.begin(), seconds.end()); }

TimeEstimate estimate_time(const StoredModel& model, const Plan& plan,
                           const JobResources& resources, const TimeSetting& setting) {
  return resources.walk() != nullptr ? walk_effort(model, plan, resources, setting)
                                     : stream_effort(model, plan, setting);
}

}  // namespace shardpress
