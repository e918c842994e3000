#include "forecast/time_estimate.h"

#include <algorithm>
#include <numeric>

#include "calibrate/store_traffic.h"
#include "methods/prune/pruning.h"
#include "methods/quantize/rounding.h"
#include "runtime/routing.h"

namespace shardpress {
namespace {

double reading_seconds(const Cost& cost, Phase phase, const Rates& rates, Index threads) {
  return cost.amount(phase, Unit::kReadBytes) / rates.read_bytes_per_second +
         cost.amount(phase, Unit::kDecodedWeights) / rates.decoded_per_second / real(threads);
}

/// For a byte that comes from any of the other ranks, of which those on the node are `near_rate`.
double seconds_per_byte(const TimeSetting& setting, double near_rate) {
  const double far = real(setting.ranks - setting.ranks_per_node) / std::max(1, setting.ranks - 1);
  return far / setting.rates.network_bytes_per_second + (1 - far) / near_rate;
}

/// The time of one rank's work, if `members` ranks form its group. It leaves out a GPU's reading.
TimeEstimate time_of(const Cost& cost, const TimeSetting& setting, int members) {
  const Rates& rates = setting.rates;
  const auto link_among = [&](int ranks) {
    return ranks <= setting.ranks_per_node ? rates.link_bytes_per_second
                                           : rates.network_bytes_per_second;
  };
  const bool is_gpu = setting.processor.memory().has_value();
  TimeEstimate time;
  for (std::size_t number = 0; number < cost.work.size(); ++number) {
    const auto phase = static_cast<Phase>(number);
    const auto amount = [&](Unit unit) { return cost.amount(phase, unit); };
    const double computing = amount(Unit::kGemmFlops) / rates.gemm_flops +
                             amount(Unit::kSolverFlops) / rates.solver_flops +
                             amount(Unit::kAttentionFlops) / rates.attention_flops +
                             amount(Unit::kCholeskyFlops) / rates.factor_flops +
                             amount(Unit::kValues) / rates.values_per_second +
                             amount(Unit::kRoundedWeights) / rates.rounded_per_second +
                             amount(Unit::kColumns) / rates.columns_per_second;
    const double gathering = amount(Unit::kGatheredBytes) / link_among(members);
    const double waiting =
        amount(Unit::kAwaitedBytes) / link_among(members) +
        amount(Unit::kExchangedBytes) * seconds_per_byte(setting, rates.link_bytes_per_second) +
        amount(Unit::kCrossingBytes) / link_among(setting.ranks);
    const double launching =
        (amount(Unit::kLibraryCalls) + amount(Unit::kKernels)) / rates.launches_per_second;
    time[phase] =
        waiting + (is_gpu ? std::max({computing, gathering, launching}) +
                                amount(Unit::kTransferredBytes) / rates.transfer_bytes_per_second
                          : computing + gathering + reading_seconds(cost, phase, rates, 1));
  }
  const double gathered = cost.amount(Unit::kGatheredBytes) + cost.amount(Unit::kAwaitedBytes);
  time.counts = {
      .launches = is_gpu ? cost.amount(Unit::kLibraryCalls) + cost.amount(Unit::kKernels) : 0,
      .product_flops = cost.amount(Unit::kGemmFlops) + cost.amount(Unit::kAttentionFlops),
      .solver_flops = cost.amount(Unit::kSolverFlops) + cost.amount(Unit::kCholeskyFlops),
      .transfer_bytes = is_gpu ? cost.amount(Unit::kTransferredBytes) : 0,
      .traffic_bytes = cost.amount(Unit::kExchangedBytes) + cost.amount(Unit::kCrossingBytes) +
                       gathered * (members - 1) / members};
  return time;
}

Index waves_in_block(const Architecture& model, const TimeSetting& setting) {
  const Index per_wave = setting.arrangement.memory_plan.pools.wave.experts * setting.ranks;
  return model.mixture() != nullptr ? ceil_div(std::ssize(model.mixture()->experts), per_wave) : 0;
}

// Beside a GPU, threads read the next block, or the next wave. Nothing hides the first of either.
void add_gpu_reading(const Cost& cost, const Architecture& model, const TimeSetting& setting,
                     TimeEstimate& time) {
  if (const Index waves = waves_in_block(model, setting); waves > 0) {
    const int lanes = setting.arrangement.memory_plan.pools.wave.lanes;
    const double all = reading_seconds(cost, Phase::kExperts, setting.rates,
                                       std::min(setting.threads, kReadersOfExpert * lanes));
    const double late = all - time[Phase::kExperts] - time[Phase::kExchange];
    // The first wave is read while its tokens travel.
    time[Phase::kExperts] += std::max(0.0, all - time[Phase::kExchange] / 2) / real(waves) +
                             std::max(0.0, late) * real(waves - 1) / real(waves);
  }
  const double all = reading_seconds(cost, Phase::kRead, setting.rates,
                                     std::min(setting.threads, kReadersOfExpert));
  const double first = all / real(std::ssize(model.blocks));
  time[Phase::kRead] += first + std::max(0.0, all - first - time.total());
}

double expert_bytes(const WalkShape& walk) {
  double bytes = 0;
  for (const auto& [expert, count] : walk.kinds.experts) {
    for (const Site& site : expert->sites) {
      for (const LinearSpec& linear : site.linears)
        bytes += real(count * walk.stored_bytes(linear));
    }
  }
  return bytes;
}

// A delivery waits for its results, for their way to the writers, and for the one before it to be
// written.
void add_writing(const WalkShape& walk, const Plan& plan, const TimeSetting& setting,
                 TimeEstimate& time) {
  const Rates& rates = setting.rates;
  Index series = 1;
  for (const ShardGroup& group : plan.shards) series = std::max(series, count_series(group));
  const double writers = real(std::min<Index>(series, setting.ranks));
  const double of_experts = expert_bytes(walk);
  const double of_others = real(plan.tensor_bytes()) - of_experts;
  // The bytes that the busiest writer receives. It works on as many of its own experts as it can.
  const double received =
      of_others * (1 - 1.0 / setting.ranks) + of_experts * (1 / writers - 1.0 / setting.ranks);
  time.traffic +=
      of_others * (1 - 1.0 / setting.ranks) + of_experts * (1 - writers / setting.ranks);
  const double writing = (of_others + of_experts / writers) / rates.write_bytes_per_second;
  time.saving += writing / real(std::ssize(walk.model.architecture().blocks));
  if (!setting.processor.memory()) {
    time[Phase::kWrite] += writing;
    return;
  }
  time.counts.transfer_bytes += real(plan.tensor_bytes()) / setting.ranks;
  // The last wave of a block is written during the next block.
  const double waves = real(std::max<Index>(1, waves_in_block(walk.model.architecture(), setting)));
  const double late = of_experts / writers / rates.write_bytes_per_second - time[Phase::kExperts] -
                      time[Phase::kExchange];
  time[Phase::kWrite] += received * seconds_per_byte(setting, rates.message_bytes_per_second) +
                         std::max(0.0, late) * (waves - 1) / waves;
  time[Phase::kWrite] += std::max(0.0, writing - time.total());
}

// The stores that come last spill first, and the very last go on to the disk.
void add_spilling(const WalkShape& walk, const Load& load, const TimeSetting& setting,
                  TimeEstimate& time) {
  constexpr double kExpertVisits = 4;
  const MemoryPlan& memory = setting.arrangement.memory_plan;
  const Index waves = waves_in_block(load.model, setting);
  const Index mixtures = std::ranges::count_if(
      load.model.blocks, [](const BlockSpec& block) { return block.mixture.has_value(); });
  const double with_disk =
      spill_traffic(walk, load, waves, memory.on_disk) +
      kExpertVisits * real(mixtures * waves * (memory.scratch - memory.on_disk));
  time.spill = with_disk / setting.rates.read_bytes_per_second;
  if (!setting.processor.memory()) return;
  const double with_host = spill_traffic(walk, load, waves, memory.on_host + memory.on_disk);
  time.spill += with_host / setting.rates.transfer_bytes_per_second;
  time.counts.transfer_bytes += with_host;
}

TimeEstimate walk_time(const Plan& plan, const JobResources& resources,
                       const TimeSetting& setting) {
  const WalkShape& walk = *resources.walk();
  const int groups = setting.arrangement.groups;
  const int members = setting.ranks / groups;
  TimeEstimate slowest;
  double traffic = 0;
  for (int rank = 0; rank < setting.ranks; ++rank) {
    const RankPosition position{setting.processor, resources.precision(), rank % members,
                                members,           rank / members,        groups};
    const Cost work = walk_cost(walk, position, setting.arrangement.memory_plan.pools.wave).work;
    TimeEstimate own = time_of(work, setting, members);
    if (setting.processor.memory()) add_gpu_reading(work, walk.model.architecture(), setting, own);
    traffic += own.counts.traffic_bytes;
    if (own.total() > slowest.total()) slowest = own;
  }
  const Load first({setting.processor, resources.precision(), 0, members, 0, groups},
                   walk.model.architecture(), walk.batches);
  add_spilling(walk, first, setting, slowest);
  slowest.saving = real(Track::store_bytes(first, false).whole * (walk.method.correction ? 2 : 1)) /
                   setting.rates.write_bytes_per_second;
  slowest.traffic = traffic;
  add_writing(walk, plan, setting, slowest);
  return slowest;
}

// Threads read and compress while one writes, so the two overlap.
TimeEstimate streaming_time(const StoredModel& model, const Plan& plan,
                            const TimeSetting& setting) {
  Cost cost = Cost().add(Phase::kRead, Unit::kReadBytes, real(model.logical().stored_bytes()));
  for (const LinearSpec* linear : model.inventory().linears()) {
    const LayerMethod method = plan.method.of(linear->module);
    const double weights = method.changes() ? real(linear->rows * linear->columns) : 0;
    cost.add(Phase::kRead, Unit::kDecodedWeights, weights);
    cost.add(Phase::kRound, Unit::kValues, 2 * weights);  // They are counted, and packed.
    if (method.pruning != nullptr) cost.add(Phase::kPrune, Unit::kValues, kPruningValues * weights);
    if (method.quantization == nullptr) continue;
    const WeightFormat& format = method.quantization->scheme.weights;
    cost.add(Phase::kRound, Unit::kRoundedWeights, rounding_work(format) * weights);
    if (format.spans_siblings()) cost.add(Phase::kRead, Unit::kDecodedWeights, weights);
  }
  Index files = 0;
  if (plan.exported) files += std::ssize(plan.exported->files);
  for (const ShardGroup& group : plan.shards) files += std::ssize(group);
  const double share = real(ceil_div(files, setting.ranks)) / real(files);
  cost = cost.repeated(share);
  TimeEstimate time = time_of(cost, setting, 1);
  if (setting.processor.memory()) {
    time[Phase::kRead] +=
        std::max(0.0, reading_seconds(cost, Phase::kRead, setting.rates, 1) - time.total());
  }
  const double writing = share * real(plan.tensor_bytes()) / setting.rates.write_bytes_per_second;
  // On the CPU, about half of writing is copying and hashing, on the cores that compress.
  const double overlap = setting.processor.memory() ? 1 : 0.5;
  time[Phase::kWrite] = writing - overlap * std::min(writing, time.total());
  return time;
}

}  // namespace

double TimeEstimate::total() const {
  double sum = std::reduce(seconds.begin(), seconds.end(), spill);
  for (const auto& [pass, own] : passes) sum += own;
  return sum;
}

std::vector<std::pair<std::string_view, double>> TimeEstimate::parts() const {
  std::vector<std::pair<std::string_view, double>> all;
  all.reserve(seconds.size() + 1);
  for (std::size_t i = 0; i < seconds.size(); ++i) all.emplace_back(kPhaseNames[i], seconds[i]);
  all.emplace_back("spill", spill);
  for (const auto& [pass, own] : passes)
    all.emplace_back(kWholePassNames.at(static_cast<std::size_t>(pass)), own);
  return all;
}

TimeEstimate estimate_time(const StoredModel& model, const Plan& plan,
                           const JobResources& resources, const TimeSetting& setting) {
  TimeEstimate time = resources.walk() != nullptr ? walk_time(plan, resources, setting)
                                                  : streaming_time(model, plan, setting);
  const Arrangement& arrangement = setting.arrangement;
  for (const auto& [pass, cost] : resources.passes()) {
    const bool is_grouped = pass != WholePass::kGeneration && pass != WholePass::kQuality;
    const int groups = is_grouped ? arrangement.groups : 1;
    const Cost work = cost(0, setting.ranks, groups, arrangement.pass_pools.at(pass).wave).work;
    const TimeEstimate own = time_of(work, setting, setting.ranks / groups);
    // Beside a GPU, threads read while it works.
    const int readers = std::min(setting.threads, kReadersOfExpert);
    time.passes[pass] = std::max(
        own.total(), reading_seconds(work.in(Phase::kRead), Phase::kRead, setting.rates, readers));
    time.traffic += own.counts.traffic_bytes * setting.ranks;
  }
  return time;
}

}  // namespace shardpress
