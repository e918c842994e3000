#include "forecast/time_estimate.h"

#include <algorithm>
#include <numeric>

#include "methods/prune/pruning.h"
#include "methods/quantize/rounding.h"

namespace shardpress {
namespace {

/// The time of one rank's work, if `members` ranks form its group.
TimeEstimate time_of(const Cost& cost, const TimeSetting& setting, int members) {
  const Rates& rates = setting.rates;
  const auto link_among = [&](int ranks) {
    return ranks <= setting.ranks_per_node ? rates.link_bytes_per_second
                                           : rates.network_bytes_per_second;
  };
  const bool is_gpu = setting.processor.memory().has_value();
  TimeEstimate time;
  double hidden_reading = 0;
  for (std::size_t phase = 0; phase < cost.work.size(); ++phase) {
    const auto amount = [&](Unit unit) { return cost.work[phase][static_cast<std::size_t>(unit)]; };
    const double computing = amount(Unit::kGemmFlops) / rates.gemm_flops +
                             amount(Unit::kSolverFlops) / rates.solver_flops +
                             amount(Unit::kAttentionFlops) / rates.attention_flops +
                             amount(Unit::kCholeskyFlops) / rates.factor_flops +
                             amount(Unit::kValues) / rates.values_per_second +
                             amount(Unit::kRoundedWeights) / rates.rounded_per_second +
                             amount(Unit::kColumns) / rates.columns_per_second +
                             amount(Unit::kExchangedBytes) / link_among(setting.ranks);
    const double gathering = amount(Unit::kGatheredBytes) / link_among(members);
    const double reading = amount(Unit::kReadBytes) / rates.read_bytes_per_second +
                           amount(Unit::kDecodedWeights) / rates.decoded_per_second;
    time.seconds[phase] = is_gpu ? std::max(computing, gathering) : computing + gathering + reading;
    hidden_reading += is_gpu ? reading : 0;
    time.traffic +=
        amount(Unit::kExchangedBytes) + amount(Unit::kGatheredBytes) * (members - 1) / members;
  }
  time[Phase::kRead] += std::max(0.0, hidden_reading - time.total());
  return time;
}

// Stores that do not fit are gone through several times in a block, and again for each wave.
double spill_seconds(const Architecture& model, const TimeSetting& setting) {
  constexpr double kVisits = 6;
  constexpr double kExpertVisits = 4;
  const MemoryPlan& memory = setting.arrangement.memory_plan;
  const MixtureSpec* mixture = model.mixture();
  const Index per_wave = memory.pools.wave.experts * setting.ranks;
  const Index mixtures = std::ranges::count_if(
      model.blocks, [](const BlockSpec& block) { return block.mixture.has_value(); });
  const double waves =
      mixture != nullptr ? real(mixtures * ceil_div(std::ssize(mixture->experts), per_wave)) : 0;
  const Rates& rates = setting.rates;
  return (kVisits * real(std::ssize(model.blocks)) + waves) *
             (real(memory.on_host) / rates.transfer_bytes_per_second +
              real(memory.on_disk) / rates.read_bytes_per_second) +
         kExpertVisits * waves * real(memory.scratch - memory.on_disk) /
             rates.read_bytes_per_second;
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
    const TimeEstimate own =
        time_of(walk_cost(walk, position, setting.arrangement.memory_plan.pools.wave).work, setting,
                members);
    traffic += own.traffic;
    if (own.total() > slowest.total()) slowest = own;
  }
  slowest.spill = spill_seconds(walk.model.architecture(), setting);

  // A block's files have few writers, and a GPU goes on meanwhile.
  const double bytes = real(plan.tensor_bytes());
  slowest.traffic = traffic + bytes * (setting.ranks - 1) / setting.ranks;
  slowest[Phase::kWrite] += std::max(0.0, bytes / setting.rates.write_bytes_per_second -
                                              (setting.processor.memory() ? slowest.total() : 0));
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
  TimeEstimate time = time_of(cost.repeated(share), setting, 1);
  const double writing = share * real(plan.tensor_bytes()) / setting.rates.write_bytes_per_second;
  // On the CPU, about half of writing is copying and hashing, on the cores that compress.
  const double overlap = setting.processor.memory() ? 1 : 0.5;
  time[Phase::kWrite] = writing - overlap * std::min(writing, time.total());
  return time;
}

}  // namespace

double TimeEstimate::total() const { return std::reduce(seconds.begin(), seconds.end(), spill); }

std::vector<std::pair<std::string_view, double>> TimeEstimate::parts() const {
  std::vector<std::pair<std::string_view, double>> all;
  all.reserve(seconds.size() + 1);
  for (std::size_t i = 0; i < seconds.size(); ++i) all.emplace_back(kPhaseNames[i], seconds[i]);
  all.emplace_back("spill", spill);
  return all;
}

TimeEstimate estimate_time(const StoredModel& model, const Plan& plan,
                           const JobResources& resources, const TimeSetting& setting) {
  return resources.walk() != nullptr ? walk_time(plan, resources, setting)
                                     : streaming_time(model, plan, setting);
}

}  // namespace shardpress
