#include "methods/correct/correction.h"

#include <algorithm>

#include "device/kernels/kernel.h"
#include "methods/output_error.h"

namespace shardpress {
namespace {

Index rows_of_goals(const Sharding& sharding, const BlockSpec& block, const Site& site) {
  Index rows = 0;
  for (const Partition& layer : sharding.linears(block, site))
    rows += round_up(layer.of(sharding.rank()).size(), kRowAlignment);
  return rows;
}

// Collective. For each token, the share of its error that no layer should make up for. What is
// left shrinks as the token's sum of squares grows past a few times the batch's median.
std::vector<float> spared_shares(Worker worker, Matrix own, Index tile) {
  constexpr float kMostOverMedian = 4;
  const Index tiles = ceil_div(own.rows, tile);
  const Index stride = padded_stride(own.columns);
  std::vector<float> sums;
  if (tiles > 0) {
    const Buffer<float> moments = padded_buffer(worker.device, tiles, own.columns);
    worker.device.launch(MeasureTiles{own, tile, false, padded_view(moments, tiles, own.columns)});
    sums = moments.download();
    sums.resize(tiles * stride);
  }
  sums = worker.cluster.concatenate(sums);
  std::vector<float> squares(own.columns);
  for (Index first = 0; first < std::ssize(sums); first += stride) {
    for (Index token = 0; token < own.columns; ++token) squares[token] += sums[first + token];
  }
  // NaN cannot be ordered, and is refused where the layer is solved.
  std::vector<float> sorted = squares;
  std::ranges::replace_if(sorted, [](float each) { return !is_finite(each); }, 0.0F);
  const auto median = sorted.begin() + own.columns / 2;
  std::ranges::nth_element(sorted, median);
  const float most = kMostOverMedian * *median;
  for (float& each : squares) each = each > most ? 1 - most / each : 0;
  return squares;
}

}  // namespace

ReferenceModel::ReferenceModel(Worker worker, const Architecture& model,
                               std::span<const BlockSpec> blocks, TrackStores track, Index fitted,
                               ActivationPool& pool)
    : worker_(worker),
      track_(track),
      fitted_(fitted),
      held_out_goals_(worker.device, track.residual->batches().subspan(fitted),
                      goal_rows(RankPosition::of(worker), model, blocks), worker.precision, pool,
                      blocks.front().is_expert ? 1 : ActivationStore::kSlots),
      executor_(worker, model, blocks, track.residual->batches(), pool) {}

Index ReferenceModel::goal_rows(const RankPosition& position, const Architecture& model,
                                std::span<const BlockSpec> blocks) {
  const Sharding sharding(position, model);
  Index most = 0;
  for (const BlockSpec& block : blocks) {
    if (block.is_head) continue;
    for (const Site& site : block.sites)
      most = std::max(most, rows_of_goals(sharding, block, site));
  }
  return most;
}

StoreBytes ReferenceModel::goal_bytes(const Load& load) {
  if (load.held_out_tokens == 0) return {};
  const Index rows = goal_rows(load.position, load.model, load.model.blocks);
  const Precision precision = load.position.precision;
  return {rows * load.padded_held_out_tokens * bytes_per_value(precision),
          load.store(rows, precision).slots};
}

Cost ReferenceModel::goal_cost(const Load& load, const BlockSpec& block, const Site& site,
                               bool spares_massive_tokens) {
  const Index rows = rows_of_goals(load.sharding, block, site);
  const bool copies = site.linear_addition() != nullptr && !site.adds_in_place();
  const bool spares =
      spares_massive_tokens && site.linear_addition() != nullptr && !block.is_expert;
  return Cost{.held = load.operands(rows) + load.floats(copies ? rows : 0) +
                      load.floats(spares ? rows + 1 : 0)}
      .add(Phase::kStatistics, Unit::kKernels, real(spares ? 4 * load.batch_count : 0))
      .add(Phase::kStatistics, Unit::kValues, load.values(rows))
      .add(Phase::kStatistics, Unit::kKernels, real(std::ssize(site.linears) * load.batch_count));
}

void ReferenceModel::begin(const Block& block, Stage stage) {
  executor_.run(block, opening_of(*block.spec, stage), track_);
}

void ReferenceModel::make_goals(const Block& block, const Site& site, TrackStores compressed,
                                Index batch, const std::vector<Matrix>& outputs, Operand goals) {
  Backend& device = worker_.device;
  const std::vector<Linear>& linears = block.linears_of(site);
  const ResidualOp* add = site.linear_addition();
  const Matrix given = add != nullptr ? compressed.at(add->into).read(batch).floats() : Matrix{};
  if (add != nullptr && !site.adds_in_place()) {
    // The residuals cancel first, since goals may be held in 16 bits.
    const PaddedMatrix error(device, given.rows, given.columns);
    device.launch(Combine{track_.at(add->into).read(batch), given, -1, error.view()});
    return device.launch(Combine{outputs.front(), error.view(), 1 / add->scale,
                                 goals.row_range({0, given.rows}), linears.front().bias.data()});
  }
  for (std::size_t i = 0; i < linears.size(); ++i) {
    device.launch(Combine{outputs[i], given, -1, goals.row_range(places_[&linears[i]]),
                          linears[i].bias.data()});
  }
}

void ReferenceModel::advance(const Block& block, const Site& site, TrackStores compressed,
                             const std::function<void(Index)>& use) {
  places_.clear();
  Index rows = 0;
  for (const Linear& linear : block.linears_of(site)) {
    places_[&linear] = {rows, rows + linear.rows.size()};
    rows += round_up(linear.rows.size(), kRowAlignment);
  }
  const Batches batches = track_.residual->batches();
  const Buffer<std::byte> values =
      padded_buffer(worker_.device, rows, widest(batches), worker_.precision);
  Watchers watchers;
  const ResidualOp* add = spares_massive_tokens_ ? site.linear_addition() : nullptr;
  std::vector<std::vector<float>> shares;
  PaddedMatrix spared;
  if (add != nullptr) {
    const Index tile = block.linears_of(site).front().partition.tile();
    for (Index batch = 0; batch < std::ssize(batches); ++batch)
      shares.push_back(spared_shares(worker_, track_.at(add->into).read(batch).floats(), tile));
    // The addition may overwrite the value whose error this is.
    watchers.before = [&](Index batch) {
      const Matrix given = compressed.at(add->into).read(batch).floats();
      const Buffer factors(worker_.device, shares[batch]);
      spared = PaddedMatrix(worker_.device, given.rows, given.columns);
      worker_.device.launch(Combine{track_.at(add->into).read(batch), given, -1, spared.view()});
      worker_.device.launch(Rescale{spared.view(), spared.view(), factors.data()});
    };
  }
  watchers.outputs = [&](Index batch, const std::vector<Matrix>& outputs) {
    goals_at_hand_ = batch < fitted_
                         ? padded_view(values, rows, batches[batch].size(), worker_.precision)
                         : held_out_goals_.write(batch - fitted_, rows);
    make_goals(block, site, compressed, batch, outputs, goals_at_hand_);
    if (add != nullptr) {
      const Operand goal = goals_at_hand_.row_range({0, spared.view().rows});
      worker_.device.launch(Combine{goal, spared.view(), -1 / add->scale, goal});
      spared = {};
    }
    if (batch < fitted_) use(batch);
  };
  executor_.advance(block, site, track_, watchers);
}

Operand ReferenceModel::goal(const Linear& linear, Index batch) {
  return (batch < fitted_ ? goals_at_hand_ : held_out_goals_.read(batch - fitted_))
      .row_range(places_.at(&linear));
}

CorrectionSums::CorrectionSums(Worker worker, const Linear& linear, Batches batches)
    : device_(&worker.device),
      linear_(&linear),
      sums_(worker, linear.rows.size() * padded_stride(linear.spec->columns), batches) {}

void CorrectionSums::add(ReferenceModel& reference, Index batch, int part, Operand input) {
  const Matrix sums = padded_view(sums_.of(part), linear_->rows.size(), input.rows);
  const Operand goal = reference.goal(*linear_, batch);
  std::vector<Gemm> gemms;
  for_each_piece({0, goal.rows}, linear_->partition.tile(), [&](Range rows) {
    gemms.push_back({.a = goal.row_range(rows),
                     .b = input,
                     .c = sums.row_range(rows),
                     .transpose_b = true,
                     .beta = 1});
  });
  device_->gemm(gemms);
}

// The step is (Y X' - W H) / (H + damping), so damping holds the weights near where they were.
PaddedMatrix CorrectionSums::solve(Matrix hessian, const CholeskyFactor& factors) && {
  const Index tile = linear_->partition.tile();
  PaddedMatrix step(std::move(sums_).finish(), linear_->rows.size(), hessian.rows);
  {
    const PaddedMatrix weights = copy_of(*device_, linear_->weights());
    std::vector<Gemm> gemms;
    add_tile_gemms(weights.view(), hessian, step.view(), tile, 1, gemms);
    for (Gemm& product : gemms) product.alpha = -1;
    device_->gemm(gemms);
  }
  factors.solve(*device_, step.view(), tile);
  return step;
}

Cost CorrectionSums::add_cost(const LayerShape& layer, bool of_expert) {
  const Load& load = layer.load;
  const Cost sums = PartSum::cost(load, layer.copy() / kFloatBytes, of_expert);
  return sums.keeping(sums.peak())
      .add(Phase::kStatistics, Unit::kGemmFlops,
           2 * layer.weights() * real(load.tokens - load.held_out_tokens))
      .add(Phase::kStatistics, Unit::kLibraryCalls,
           real(layer.tiles() * load.gemm_calls) * (1 - load.held_out_share()));
}

// A GEMM with the whole Hessian, and two substitutions.
Cost CorrectionSums::solve_cost(const LayerShape& layer) {
  return (Cost{layer.copy(), layer.copy()} += solver_pass_cost(layer, 1).repeated(2))
      .add(Phase::kSolve, Unit::kSolverFlops, 2 * layer.weights() * real(layer.spec.columns));
}

}  // namespace shardpress
