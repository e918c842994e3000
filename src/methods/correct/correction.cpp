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

// An expert adds to zeros, which have no error.
const ResidualOp* spared_addition(const BlockSpec& block, const Site& site) {
  return block.is_expert ? nullptr : site.linear_addition();
}

// Collective. Each token's sum of squares, by batch.
std::vector<std::vector<float>> squares_by_token(Worker worker, ActivationStore& store,
                                                 Index tile) {
  const Batches batches = store.batches();
  const Index stride = padded_stride(widest(batches));
  std::vector<std::vector<float>> squares;
  // So many batches share a wait for the device, and their sums take less room than one batch.
  for_each_piece({0, std::ssize(batches)}, ceil_div(tile, 2), [&](Range some) {
    const Index tiles = ceil_div(store.read(some.begin).rows, tile);
    std::vector<float> own;
    if (tiles > 0) {
      const Buffer<float> sums = padded_buffer(worker.device, some.size() * tiles, widest(batches));
      const Matrix places = padded_view(sums, some.size() * tiles, widest(batches));
      for (Index i = 0; i < some.size(); ++i) {
        const Matrix values = store.read(some.begin + i).floats();
        const Matrix place = places.row_range({i * tiles, (i + 1) * tiles});
        worker.device.launch(
            MeasureTiles{values, tile, false, place.column_range({0, values.columns})});
      }
      own = sums.download();
      own.resize(some.size() * tiles * stride);
    }
    for (Index i = 0; i < some.size(); ++i) {
      const auto first = own.begin() + i * tiles * stride;
      const std::vector<float> all =
          worker.cluster.concatenate(std::vector<float>(first, first + tiles * stride));
      std::vector<float>& totals = squares.emplace_back(batches[some.begin + i].size());
      for (Index row = 0; row < std::ssize(all); row += stride) {
        for (Index token = 0; token < std::ssize(totals); ++token)
          totals[token] += all[row + token];
      }
    }
  });
  return squares;
}

// For each token of a batch, the share of its error that no layer should make up for. A massive
// token's sum of squares can be a million times the median, and its error would then outweigh all
// the others', although the next norm divides it away.
std::vector<float> spared_shares(std::vector<float> squares) {
  constexpr float kMostOverMedian = 4;
  // NaN cannot be ordered, and is refused where the layer is solved.
  std::vector<float> sorted = squares;
  std::ranges::replace_if(sorted, [](float each) { return !is_finite(each); }, 0.0F);
  const auto median = sorted.begin() + std::ssize(sorted) / 2;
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

Cost ReferenceModel::goal_cost(const Load& load, const BlockSpec& block, const Site& site) {
  const Index rows = rows_of_goals(load.sharding, block, site);
  const bool copies = site.linear_addition() != nullptr && !site.adds_in_place();
  const bool spares = spared_addition(block, site) != nullptr;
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
  const ResidualOp* add = spared_addition(*block.spec, site);
  std::vector<std::vector<float>> shares;
  PaddedMatrix spared;
  if (add != nullptr) {
    const Index tile = block.linears_of(site).front().partition.tile();
    for (std::vector<float>& squares : squares_by_token(worker_, track_.at(add->into), tile))
      shares.push_back(spared_shares(std::move(squares)));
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
