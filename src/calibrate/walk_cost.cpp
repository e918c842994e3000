#include "calibrate/walk_cost.h"

#include <algorithm>

#include "calibrate/site_calibration.h"
#include "calibrate/store_traffic.h"
#include "device/gpu_shapes.h"
#include "methods/data_free.h"
#include "runtime/block_reader.h"
#include "runtime/embedding.h"
#include "runtime/mixture.h"

namespace shardpress {
namespace {

// What a thread holds of a tensor that it reads, as stored and as floats.
constexpr Index kPieceBytes = 4'500'000;

/// The work of some blocks or experts, and the most memory that one of them takes.
struct BlockCost {
  /// Its `held` is this rank's share of the results. The weights are not in it.
  Cost cost;
  Index weights = 0;
  // The rest are bytes of the host's memory.
  Index largest_tensor = 0;
  Index all_tensors = 0;
  Index kept_files = 0;
};

/// The share of the blocks whose output another block reads.
double share_feeding(const Load& load) { return 1 - 1 / real(std::ssize(load.model.blocks)); }

void add_host_bytes(const WalkShape& walk, const Load& load, const BlockSpec& block,
                    const Site& site, BlockCost& own) {
  const Keeping& keeps = walk.method.keeps;
  const bool is_gathered = load.position.ranks * load.position.groups > 1 || block.is_expert;
  Index kept = keeps.hessians ? padded_bytes(site.columns(), site.columns()) : 0;
  for (const LayerShape& layer : changed_layers(load, walk.method, block, site)) {
    if (keeps.masks) kept += layer.copy() + 3 * layer.spec.rows * site.columns() / 8;
    const Index stored = walk.stored_bytes(layer.spec);
    // A tensor that is stored transposed is put together in a copy.
    const Index copies = (is_gathered ? 1 : 0) + (layer.spec.transposed ? 1 : 0);
    own.largest_tensor = std::max(own.largest_tensor, copies * stored);
    own.all_tensors += stored;
  }
  own.kept_files = block.is_expert ? own.kept_files + kept : std::max(own.kept_files, kept);
}

/// The walks through a dense block that come first: the survey of the model, and smoothing's.
Cost surveys_cost(const WalkShape& walk, const Load& load, const BlockSpec& block) {
  const Method& method = walk.method;
  const double surveys = method.needs().survey ? 1 : 0;
  const double walks = surveys + (method.smoothing ? 1 : 0);
  Cost cost;
  for (const Site& site : block.sites) {
    if (walks == 0 || load.batches.all.empty()) break;
    const double advances = &site == &block.sites.back() ? surveys * share_feeding(load) : walks;
    cost += BlockExecutor::observe_cost(load, block, site, false).repeated(walks);
    cost += BlockExecutor::advance_cost(load, block, site).repeated(advances);
    if (!method.smoothing) continue;
    Cost choosing;
    for (const LayerShape& layer : changed_layers(load, method, block, site))
      choosing += smoothing_cost(method, layer);
    cost += choosing.keeping(0);
  }
  return cost;
}

BlockCost block_cost(const WalkShape& walk, const Load& load, const BlockSpec& block) {
  const Method& method = walk.method;
  const bool has_samples = !load.batches.all.empty();
  const bool walks_twice = has_samples && method.inputs == Inputs::kBlock;
  const Cost reading = BlockReader::cost(load, walk.model, block);
  BlockCost own{Cost{.work = reading.work}.repeated(method.needs().survey ? 2 : 1), reading.held};
  own.cost.then(surveys_cost(walk, load, block));
  for (const Site& site : block.sites) {
    const bool is_end = &site == &block.sites.back() &&
                        (!block.mixture || block.mixture->position < block.sites.size());
    const double onwards = walks_twice ? 0 : share_feeding(load);
    own.cost.then(site_cost(load, method, block, site, walk.stored_bytes, is_end ? onwards : 1));
    add_host_bytes(walk, load, block, site, own);
  }
  for (const Site& site : walks_twice ? block.sites : std::span<const Site>())
    own.cost.then(BlockExecutor::advance_cost(load, block, site).repeated(share_feeding(load)));
  if (has_samples)
    own.cost.then(BlockExecutor::outside_cost(load, block).repeated(real(count_tracks(method))));
  if (block.mixture && has_samples)
    own.cost.then(Track::route_cost(load, *block.mixture).repeated(real(count_tracks(method))));
  return own;
}

BlockCost fold_kinds(const WalkShape& walk, const Load& load, const std::vector<BlockKind>& kinds) {
  BlockCost all;
  Index results = 0;
  for (const auto& [block, count] : kinds) {
    const BlockCost own = block_cost(walk, load, *block);
    all.cost += own.cost.keeping(0).repeated(real(count));
    results = std::max(results, own.cost.held);
    for (const auto field : {&BlockCost::weights, &BlockCost::largest_tensor,
                             &BlockCost::all_tensors, &BlockCost::kept_files})
      all.*field = std::max(all.*field, own.*field);
  }
  all.cost = all.cost.keeping(results);
  return all;
}

StoreBytes sample_stores(const Method& method, const Load& load) {
  StoreBytes bytes;
  for (const StoreTier& tier : store_tiers(method, load)) bytes += tier.bytes;
  return bytes;
}

// Experts in lockstep share their kernels, and their factorizations take turns on the streams.
Cost in_lanes(Cost cost, Index lanes) {
  for (std::size_t number = 0; number < cost.work.size(); ++number) {
    const auto phase = static_cast<Phase>(number);
    const Index at_once = phase == Phase::kFactor ? std::min(lanes, kGpuQueues) : lanes;
    cost.add(phase, Unit::kColumns, cost.amount(phase, Unit::kColumns) * (1 / real(at_once) - 1));
    cost.add(phase, Unit::kKernels, cost.amount(phase, Unit::kKernels) * (1 / real(lanes) - 1));
  }
  return cost;
}

/// `resident` is what stays in the back end's memory while the experts are worked on.
void add_experts(const WalkShape& walk, const Load& load, WaveShape wave, Index resident,
                 PassCost& total) {
  const Method& method = walk.method;
  const Load alone = load.of_expert();
  const BlockCost each = fold_kinds(walk, alone, walk.kinds.experts);
  const bool is_gpu = load.position.processor.memory().has_value();
  ExpertNeeds needs{each.cost, count_tracks(method), inner_features(load), each.weights};
  if (method.correction) {
    ++needs.flows;
    needs.working_features += inner_features(load);
  }
  if (method.correction && load.batches.any_held_out) {
    needs.working_features += ReferenceModel::goal_rows(alone.position, load.model,
                                                        {walk.kinds.experts.front().example, 1});
  }
  MemoryEstimate& memory = total.memory;
  add_waves(load, wave, needs, resident, memory);
  const Index ranks = Index{load.position.ranks} * load.position.groups;
  memory.host += (wave.experts + 1) * each.kept_files +
                 (is_gpu ? kReadersOfExpert * wave.lanes : wave.lanes - 1) * kPieceBytes;
  // A GPU's results wait in pinned memory, and then on their writer while the next wave runs.
  memory.host += is_gpu ? (2 + ranks) * wave.experts * each.all_tensors : each.largest_tensor;

  const Index experts = std::ssize(load.model.mixture()->experts);
  const double busiest = real(ceil_div(experts, ranks)) / real(experts);
  total.work += in_lanes(each.cost, is_gpu ? wave.lanes : 1).repeated(busiest).in(Phase::kExperts);
  for (const auto& [block, count] : walk.kinds.blocks) {
    if (!block->mixture || load.batches.all.empty()) continue;
    const double trips = real(count * needs.flows) * (1 + share_feeding(load));
    total.work += Dispatch::cost(load, wave).repeated(trips);
  }
}

Index survey_bytes(const WalkShape& walk) {
  if (!walk.method.needs().survey) return 0;
  Index features = 0;
  for (const std::vector<BlockKind>* kinds : {&walk.kinds.blocks, &walk.kinds.experts}) {
    for (const auto& [block, count] : *kinds) {
      for (const Site& site : block->sites) features += count * site.columns();
    }
  }
  return features * Index{sizeof(FeatureStatistic)};
}

}  // namespace

PassCost walk_cost(const WalkShape& walk, const RankPosition& position, WaveShape wave) {
  const Load load(position, walk.model.architecture(), walk.batches);
  const BlockCost block = fold_kinds(walk, load, walk.kinds.blocks);
  const bool is_gpu = position.processor.memory().has_value();
  const Index resident = (is_gpu ? 2 : 1) * block.weights;
  PassCost total{{.working = resident + block.cost.peak(),
                  .host = block.kept_files + block.largest_tensor + survey_bytes(walk) +
                          2 * kPieceBytes + blas_bytes(position.processor)},
                 block.cost};
  MemoryEstimate& memory = total.memory;
  if (is_gpu) memory.host += block.weights + 2 * block.cost.held + block.all_tensors;
  if (!walk.kinds.experts.empty()) add_experts(walk, load, wave, resident, total);
  if (walk.batches.all.empty()) return total;

  memory.samples = sample_stores(walk.method, load);
  // The embedding, and a sample for a snapshot, pass through the device and twice the host.
  const Index sample = load.floats(load.own(load.sharding.residual()));
  const Index copies = is_gpu ? 1 : 3;
  const Index hidden = load.model.hidden;
  const Index rounding =
      walk.method.ends.contains(module_of(load.model.embedding))
          ? data_free_bytes(std::min(load.model.vocabulary, ceil_div(kTableFloatsPerRead, hidden)),
                            hidden) *
                5 / 4
          : 0;
  // Beside a GPU, the first block is read meanwhile.
  const Index ahead = is_gpu ? block.weights : 0;
  memory.working = std::max({memory.working, ahead + copies * embedding_bytes(load) + rounding,
                             resident + copies * sample});
  memory.host += count_tracks(walk.method) * Track::routing_bytes(load) + (is_gpu ? 3 * sample : 0);
  memory.host = std::max(memory.host, is_gpu ? ahead + 2 * embedding_bytes(load) : 0);
  return total;
}

}  // namespace shardpress
