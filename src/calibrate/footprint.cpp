#include "calibrate/footprint.h"

#include <algorithm>
#include <numeric>
#include "device/kernels/pruning.h"
#include "methods/correct/correction.h"
#include "methods/prune/sparsegpt.h"
#include "methods/solver/shared_cholesky.h"
#include "methods/solver/tiles.h"

namespace shardpress {
namespace {

constexpr Index kFloatBytes = 4;
// A span, then a scale and a zero point.
constexpr Index kBytesPerGroup = 16;
constexpr Index kBytesPerStatistic = sizeof(FeatureStatistic);
// What a thread holds of a tensor that it reads, as stored and as floats.
constexpr Index kPieceBytes = 4'500'000;

// What a layer holds until its site is done, and the most that it takes besides at one time.
struct LayerBytes {
  Index held = 0;
  Index passing = 0;
  /// The same while it is corrected, which comes first.
  Index correcting = 0;
};

LayerBytes layer_bytes(const RankPosition& position, const Method& method, const LinearSpec& linear,
                       const Partition& partition, Index held_out_tokens) {
  const Index rows = partition.of(position.rank).size();
  const Index columns = linear.columns;
  const Index copy = padded_bytes(rows, columns);
  const Index tiles = Tiles::bytes(rows, columns, partition.tile());
  const Index checking = held_out_tokens > 0 ? 3 * copy + 2 * padded_bytes(rows, held_out_tokens) +
                                                   rows * 4 * kParts * kFloatBytes
                                             : 0;
  const Pruning* pruning = method.pruning_of(linear.module);
  const Quantization* quantization = method.quantization_of(linear.module);

  LayerBytes bytes;
  const auto pass = [&](Index amount) { bytes.passing = std::max(bytes.passing, amount); };
  const auto descend = [&] { pass(copy + std::max(4 * tiles, checking)); };
  if (method.needs_input_statistics(linear.module)) bytes.held += copy;
  if (method.needs_hessian(linear.module)) pass(copy);
  if (method.corrects(linear.module)) bytes.correcting = std::max({copy, tiles, checking});
  if (pruning != nullptr) {
    const Index selecting =
        rows * RadixSelection::kBins * kFloatBytes +
        position.ranks * RadixSelection::kBins * static_cast<Index>(sizeof(Index));
    pass(selecting + copy);
    if (pruning->rule == Pruning::Rule::kSparseGpt)
      pass(selecting + 3 * tiles + 2 * rows * kSelectedTogether * kFloatBytes);
    if (pruning->passes > 0) descend();
  }
  if (quantization != nullptr) {
    const Index groups = quantization->scheme.weights.groups(columns);
    const Index result = rows * (columns + groups * kBytesPerGroup);
    pass(ceil_div(linear.rows, 128) * groups * static_cast<Index>(sizeof(Index)));
    bytes.held += result;
    if (quantization->needs_factor()) pass((quantization->is_refined() ? 3 : 2) * tiles);
    if (quantization->passes > 0) descend();
    if (quantization->is_refined() && held_out_tokens > 0) {
      bytes.held += copy + result;
      pass(checking);
    }
  }
  return bytes;
}

// Smoothing comes before all else. AWQ rounds two copies of each layer of a site.
Index smoothing_bytes(const Method& method, const LinearSpec& linear, Index rows, Index tile) {
  constexpr Index kSumsPerRow = 128;
  constexpr Index kSmallestGroup = 16;
  const Index measuring = ceil_div(rows, tile) * linear.columns * kBytesPerStatistic;
  if (method.smoothing.value().rule != Smoothing::Rule::kAwq) return measuring;
  const Quantization* quantization = method.quantization_of(linear.module);
  const Index groups = quantization != nullptr
                           ? quantization->scheme.weights.groups(linear.columns)
                           : linear.columns / std::gcd(kSmallestGroup, linear.columns);
  return measuring + 2 * padded_bytes(rows, linear.columns) +
         rows * (linear.columns + groups * kBytesPerGroup + kSumsPerRow);
}

struct BlockBytes {
  /// Of the back end's memory, at the worst site, besides the weights and the sweepers.
  Index working = 0;
  /// This rank's share of the results.
  Index outputs = 0;
  // The rest are of the host's memory.
  Index largest_tensor = 0;
  Index all_tensors = 0;
  /// For the files that the job keeps.
  Index kept = 0;
};

void add_site(const WalkShape& walk, const Footprint& footprint, const BlockSpec& block, Site site,
              BlockBytes& bytes) {
  const Method& method = walk.method;
  const RankPosition& position = footprint.position();
  const Sharding sharding(position, walk.model);
  const std::vector<Partition> partitions = sharding.linears(block, site);
  const Index columns = block.linears[site].front().columns;
  const Index square = padded_bytes(columns, columns);
  // An expert's tokens are all in one part.
  const auto part_sum = [&](Index floats) {
    return block.is_expert() ? floats * kFloatBytes : PartSum::bytes(floats, position.groups);
  };

  LayerBytes layers;
  Index steps = 0;
  Index smoothing = 0;
  Index results = 0;
  Index kept = method.keeps.hessians ? square : 0;
  bool has_hessian = false;
  for (std::size_t i = 0; i < partitions.size(); ++i) {
    const LinearSpec& linear = block.linears[site][i];
    const Index rows = partitions[i].of(position.rank).size();
    has_hessian = has_hessian || method.needs_hessian(linear.module);
    if (!method.changes(linear.module)) continue;
    const LayerBytes own = layer_bytes(position, method, linear, partitions[i],
                                       walk.batches.any_held_out ? footprint.widest() : 0);
    layers = {layers.held + own.held, std::max(layers.passing, own.passing),
              std::max(layers.correcting, own.correcting)};
    if (method.corrects(linear.module)) steps += part_sum(rows * padded_stride(columns));
    if (method.smoothing) smoothing += smoothing_bytes(method, linear, rows, partitions[i].tile());
    if (method.keeps.masks) kept += rows * columns * kFloatBytes + 3 * linear.rows * columns / 8;
    const Index stored = walk.stored_bytes(linear);
    results += rows * ceil_div(stored, linear.rows);
    // One that is stored transposed is put together in a copy.
    bytes.largest_tensor = std::max(
        bytes.largest_tensor, ((position.ranks * position.groups > 1 || block.is_expert() ? 1 : 0) +
                               (linear.transposed ? 1 : 0)) *
                                  stored);
    bytes.all_tensors += stored;
  }

  Index observing = 0;
  Index solving = layers.held + std::max(layers.passing, results);
  if (has_hessian) {
    const Index strips = Strips(columns, sharding.tile_sizes().hessian_rows, position.ranks)
                             .floats_of(position.rank);
    const Index hessian_options = cholesky_factor_bytes(
        position.processor, columns, block.is_expert() ? 0 : sharding.tile_sizes().panel_rows,
        position.ranks);
    observing = steps + std::max({part_sum(strips), strips * kFloatBytes + square,
                                  2 * square + std::max(layers.correcting, hessian_options)});
    solving = 2 * square + layers.held + std::max(layers.passing, hessian_options);
  }
  const Index advancing =
      footprint.advancing(block, site) + std::max(results, has_hessian ? square : 0);
  bytes.working = std::max(
      {bytes.working, smoothing, bytes.outputs + std::max({observing, solving, advancing})});
  bytes.outputs += results;
  bytes.kept = block.is_expert() ? bytes.kept + kept : std::max(bytes.kept, kept);
}

BlockBytes most_of(const WalkShape& walk, const Footprint& footprint,
                   const std::vector<BlockKind>& kinds) {
  BlockBytes most;
  for (const BlockKind& kind : kinds) {
    BlockBytes own;
    for (const Site site : kind.example->sites())
      add_site(walk, footprint, *kind.example, site, own);
    most = {std::max(most.working, own.working), std::max(most.outputs, own.outputs),
            std::max(most.largest_tensor, own.largest_tensor),
            std::max(most.all_tensors, own.all_tensors), std::max(most.kept, own.kept)};
  }
  return most;
}

// The states of the model in which samples reach the experts.
Index count_tracks(const Method& method) {
  return 1 + (method.inputs == Inputs::kBlock ? 1 : 0) + (method.correction ? 1 : 0);
}

StoreBytes sample_streams(const WalkShape& walk, const Footprint& footprint) {
  const Method& method = walk.method;
  StoreBytes bytes = footprint.sweeper_streams();
  for (Index i = 0; i < count_tracks(method); ++i)
    (bytes += footprint.residual()) += footprint.mixture_inputs();
  if (method.smoothing && method.inputs != Inputs::kBlock) bytes += footprint.residual();
  if (!method.correction) return bytes;
  const RankPosition& position = footprint.position();
  return (bytes += footprint.sweeper_streams()) +=
         footprint.store(ReferenceModel::goal_rows(position, walk.model, walk.model.blocks),
                         position.precision);
}

// `resident` is what stays in the back end's memory meanwhile.
void add_experts(const WalkShape& walk, const Footprint& footprint, WaveShape wave, Index resident,
                 MemoryEstimate& estimate) {
  const Architecture& model = walk.model;
  const Footprint alone = footprint.alone();
  const std::span expert(walk.kinds.experts.front().example, 1);
  const BlockBytes each = most_of(walk, alone, walk.kinds.experts);
  const Index sweepers = walk.method.correction ? 2 : 1;
  const Index lane = alone.blocks(expert) + sweepers * alone.executor(expert) + each.working;
  Index slots = 0;
  if (!walk.batches.all.empty()) {
    slots += estimate.add_wave_streams(footprint, wave, model.hidden,
                                       count_tracks(walk.method) + sweepers - 1);
    slots += estimate.add_working_streams(
        footprint, wave, expert.front().linears[kMlpOutput].front().columns, sweepers);
    slots += estimate.add_working_streams(
        footprint, wave, ReferenceModel::goal_rows(alone.position(), model, expert), sweepers - 1);
  }
  estimate.beside_wave = resident + slots + wave.experts * each.outputs +
                         std::max(footprint.dispatch(wave), wave.lanes * lane);
  estimate.working = std::max(estimate.working, estimate.beside_wave);
  estimate.host +=
      (wave.experts + 1) * each.kept + alone.read_ahead(expert) + (wave.lanes - 1) * kPieceBytes;
  const RankPosition& position = footprint.position();
  // A GPU's results wait in pinned memory, and then on their writer while the next wave runs.
  estimate.host += position.processor.memory() ? (2 + Index{position.ranks} * position.groups) *
                                                     wave.experts * each.all_tensors
                                               : each.largest_tensor;
}

Index survey_bytes(const WalkShape& walk) {
  if (std::ranges::none_of(walk.method.prunings(), &Pruning::needs_survey)) return 0;
  Index features = 0;
  for (const std::vector<BlockKind>* kinds : {&walk.kinds.blocks, &walk.kinds.experts}) {
    for (const auto& [block, count] : *kinds) {
      for (const Site site : block->sites())
        features += count * block->linears[site].front().columns;
    }
  }
  return features * kBytesPerStatistic;
}

}  // namespace

MemoryEstimate calibration_memory(const WalkShape& walk, const RankPosition& position,
                                  WaveShape wave) {
  const Architecture& model = walk.model;
  const Footprint footprint(position, model, walk.batches.all);
  const BlockBytes block = most_of(walk, footprint, walk.kinds.blocks);
  const bool has_samples = !walk.batches.all.empty();
  const Index sweepers =
      has_samples ? (walk.method.correction ? 2 : 1) * footprint.executor(model.blocks) : 0;
  const Index resident = footprint.blocks(model.blocks) + sweepers;

  MemoryEstimate estimate{
      .working = resident + std::max(block.working, block.outputs + footprint.router()),
      .host = block.kept + survey_bytes(walk) + 2 * kPieceBytes + blas_bytes(position.processor)};
  const bool is_apart = position.processor.memory().has_value();
  estimate.host += is_apart ? footprint.read_ahead(model.blocks) + 2 * block.outputs +
                                  block.all_tensors + block.largest_tensor
                            : block.largest_tensor;
  if (!walk.kinds.experts.empty()) add_experts(walk, footprint, wave, resident, estimate);
  if (!has_samples) return estimate;

  estimate.samples = sample_streams(walk, footprint);
  estimate.working = std::max(estimate.working, (is_apart ? 1 : 3) * footprint.embedding());
  // For a snapshot, a sample passes through the device, the host and the library.
  const Index sample =
      footprint.floats(Sharding(position, model).residual().of(position.rank).size());
  estimate.working = std::max(estimate.working, resident + (is_apart ? 1 : 3) * sample);
  if (is_apart) estimate.host += 3 * sample;
  estimate.host = std::max(estimate.host + count_tracks(walk.method) * footprint.routing(),
                           is_apart ? 2 * footprint.embedding() : 0);
  return estimate;
}

}  // namespace shardpress
