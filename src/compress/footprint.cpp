#include "compress/footprint.h"

#include <algorithm>
#include <numeric>
#include "compress/correction.h"
#include "compress/shared_cholesky.h"
#include "compress/sparsegpt.h"
#include "compress/tiles.h"
#include "device/kernels/pruning.h"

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

LayerBytes layer_bytes(const Seat& seat, const Method& method, const LinearSpec& linear,
                       const Partition& partition, Index held_out_tokens) {
  const Index rows = partition.of(seat.rank).size();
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
    const Index selecting = rows * Selection::kBins * kFloatBytes +
                            seat.ranks * Selection::kBins * static_cast<Index>(sizeof(Index));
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
  const Seat& seat = footprint.seat();
  const Sharding sharding(seat, walk.model);
  const std::vector<Partition> partitions = sharding.linears(block, site);
  const Index columns = block.linears[site].front().columns;
  const Index square = padded_bytes(columns, columns);
  // An expert's tokens are all in one part.
  const auto part_sum = [&](Index floats) {
    return block.is_expert() ? floats * kFloatBytes : PartSum::bytes(floats, seat.groups);
  };

  LayerBytes layers;
  Index steps = 0;
  Index smoothing = 0;
  Index results = 0;
  Index kept = method.keeps.hessians ? square : 0;
  bool has_hessian = false;
  for (std::size_t i = 0; i < partitions.size(); ++i) {
    const LinearSpec& linear = block.linears[site][i];
    const Index rows = partitions[i].of(seat.rank).size();
    has_hessian = has_hessian || method.needs_hessian(linear.module);
    if (!method.changes(linear.module)) continue;
    const LayerBytes own = layer_bytes(seat, method, linear, partitions[i],
                                       walk.batches.any_held_out ? footprint.widest() : 0);
    layers = {layers.held + own.held, std::max(layers.passing, own.passing),
              std::max(layers.correcting, own.correcting)};
    if (method.corrects(linear.module)) steps += part_sum(rows * padded_stride(columns));
    if (method.smoothing) smoothing += smoothing_bytes(method, linear, rows, partitions[i].tile());
    if (method.keeps.masks) kept += rows * columns * kFloatBytes + 3 * linear.rows * columns / 8;
    const Index stored = walk.stored_bytes(linear);
    results += rows * ceil_div(stored, linear.rows);
    // One that is stored transposed is put together in a copy.
    bytes.largest_tensor = std::max(bytes.largest_tensor,
                                    ((seat.ranks * seat.groups > 1 || block.is_expert() ? 1 : 0) +
                                     (linear.transposed ? 1 : 0)) *
                                        stored);
    bytes.all_tensors += stored;
  }

  Index observing = 0;
  Index solving = layers.held + std::max(layers.passing, results);
  if (has_hessian) {
    const Index strips =
        Strips(columns, sharding.grain().hessian_rows, seat.ranks).floats_of(seat.rank);
    const Index factoring = factoring_bytes(
        seat.processor, columns, block.is_expert() ? 0 : sharding.grain().panel_rows, seat.ranks);
    observing = steps + std::max({part_sum(strips), strips * kFloatBytes + square,
                                  2 * square + std::max(layers.correcting, factoring)});
    solving = 2 * square + layers.held + std::max(layers.passing, factoring);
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

StreamBytes sample_streams(const WalkShape& walk, const Footprint& footprint) {
  const Method& method = walk.method;
  StreamBytes bytes = footprint.sweeper_streams();
  for (Index i = 0; i < count_tracks(method); ++i)
    (bytes += footprint.residual()) += footprint.mixture_inputs();
  if (method.smoothing && method.inputs != Inputs::kBlock) bytes += footprint.residual();
  if (!method.correction) return bytes;
  const Seat& seat = footprint.seat();
  return (bytes += footprint.sweeper_streams()) += footprint.stream(
             DenseTwin::goal_rows(seat, walk.model, walk.model.blocks), seat.precision);
}

// `resident` is what stays in the back end's memory meanwhile.
void add_experts(const WalkShape& walk, const Footprint& footprint, WaveShape wave, Index resident,
                 Demand& demand) {
  const Architecture& model = walk.model;
  const Footprint alone = footprint.alone();
  const std::span expert(walk.kinds.experts.front().example, 1);
  const BlockBytes each = most_of(walk, alone, walk.kinds.experts);
  const Index sweepers = walk.method.correction ? 2 : 1;
  const Index lane = alone.blocks(expert) + sweepers * alone.sweeper(expert) + each.working;
  Index slots = 0;
  if (!walk.batches.all.empty()) {
    slots += demand.add_wave_streams(footprint, wave, model.hidden,
                                     count_tracks(walk.method) + sweepers - 1);
    slots += demand.add_working_streams(
        footprint, wave, expert.front().linears[kMlpOutput].front().columns, sweepers);
    slots += demand.add_working_streams(
        footprint, wave, DenseTwin::goal_rows(alone.seat(), model, expert), sweepers - 1);
  }
  demand.beside_wave = resident + slots + wave.experts * each.outputs +
                       std::max(footprint.dispatch(wave), wave.lanes * lane);
  demand.working = std::max(demand.working, demand.beside_wave);
  demand.host +=
      (wave.experts + 1) * each.kept + alone.read_ahead(expert) + (wave.lanes - 1) * kPieceBytes;
  const Seat& seat = footprint.seat();
  // A GPU's results wait in pinned memory, and then on their writer while the next wave runs.
  demand.host += seat.processor.memory()
                     ? (2 + Index{seat.ranks} * seat.groups) * wave.experts * each.all_tensors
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

Demand compression_demand(const WalkShape& walk, const Seat& seat, WaveShape wave) {
  const Architecture& model = walk.model;
  const Footprint footprint(seat, model, walk.batches.all);
  const BlockBytes block = most_of(walk, footprint, walk.kinds.blocks);
  const bool has_samples = !walk.batches.all.empty();
  const Index sweepers =
      has_samples ? (walk.method.correction ? 2 : 1) * footprint.sweeper(model.blocks) : 0;
  const Index resident = footprint.blocks(model.blocks) + sweepers;

  Demand demand{
      .working = resident + std::max(block.working, block.outputs + footprint.router()),
      .host = block.kept + survey_bytes(walk) + 2 * kPieceBytes + blas_bytes(seat.processor)};
  const bool is_apart = seat.processor.memory().has_value();
  demand.host += is_apart ? footprint.read_ahead(model.blocks) + 2 * block.outputs +
                                block.all_tensors + block.largest_tensor
                          : block.largest_tensor;
  if (!walk.kinds.experts.empty()) add_experts(walk, footprint, wave, resident, demand);
  if (!has_samples) return demand;

  demand.samples = sample_streams(walk, footprint);
  demand.working = std::max(demand.working, (is_apart ? 1 : 3) * footprint.embedding());
  // For a snapshot, a sample passes through the device, the host and the library.
  const Index sample = footprint.floats(Sharding(seat, model).residual().of(seat.rank).size());
  demand.working = std::max(demand.working, resident + (is_apart ? 1 : 3) * sample);
  if (is_apart) demand.host += 3 * sample;
  demand.host = std::max(demand.host + count_tracks(walk.method) * footprint.routing(),
                         is_apart ? 2 * footprint.embedding() : 0);
  return demand;
}

}  // namespace shardpress
