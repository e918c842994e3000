#include "runtime/executor.h"

#include <array>

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

std::unique_ptr<OpRunner> runner_of(const Sharding& sharding, const BlockSpec& block,
                                    const Site& site) {
  return std::visit(
      [&](const auto& op) {
        return make_runner({sharding, site, sharding.linears(block, site)}, op);
      },
      site.then);
}

std::vector<Rope> kinds_of_rope(std::span<const BlockSpec> blocks) {
  std::vector<Rope> kinds;
  for (const BlockSpec& block : blocks) {
    const AttentionOp* op = block.attention();
    if (op != nullptr && op->rope && std::ranges::count(kinds, *op->rope) == 0)
      kinds.push_back(*op->rope);
  }
  return kinds;
}

/// With any other stride, a tile's alignment would depend on its place among the rank's rows.
constexpr bool needs_copy(Index columns, Precision precision) {
  return precision != Precision::kFloat32 || columns % 4 != 0;
}

/// A site's layers as they are now, in the form that GEMMs read.
class Projector {
 public:
  Projector(Worker worker, const std::vector<Linear>& linears, Index tokens)
      : worker_(worker), linears_(linears) {
    for (const Linear& linear : linears) {
      const Matrix own = linear.weights();
      if (linear.input_quantizer && quantized_.size() == 0)
        quantized_ = padded_buffer(worker.device, own.columns, tokens, worker.precision);
      Operand& weights = weights_.emplace_back(own);
      if (!needs_copy(own.columns, worker.precision)) continue;
      copies_.push_back(padded_buffer(worker.device, own.rows, own.columns, worker.precision));
      weights = padded_view(copies_.back(), own.rows, own.columns, worker.precision);
      worker.device.launch(Convert{own, weights});
    }
  }

  void project(Operand input, const std::vector<Matrix>& outputs, float beta) const {
    Backend& device = worker_.device;
    std::vector<Gemm> gemms;
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      Operand operand = input;
      if (const auto& quantizer = linears_[i].input_quantizer) {
        device.gemm(std::exchange(gemms, {}));  // They may read the buffer to be refilled.
        operand = padded_view(quantized_, input.rows, input.columns, worker_.precision);
        device.launch(QuantizeActivations{input, operand, *quantizer});
      }
      add_tile_gemms(weights_[i], operand, outputs[i], linears_[i].partition.tile(), beta, gemms);
    }
    device.gemm(gemms);
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      if (linears_[i].spec->has_bias) device.launch(AddBias{outputs[i], linears_[i].bias.data()});
    }
  }

 private:
  Worker worker_;
  const std::vector<Linear>& linears_;
  std::vector<Operand> weights_;
  std::vector<Buffer<std::byte>> copies_;
  Buffer<std::byte> quantized_;
};

}  // namespace

Input Input::of(const Sharding& sharding, const BlockSpec& block, const Site& site) {
  Input input{site.input, site.norm ? &*site.norm : nullptr, sharding.residual()};
  for (const Site* earlier = block.sites.data(); earlier != &site; ++earlier) {
    for (const auto& [value, features] : runner_of(sharding, block, *earlier)->writes()) {
      if (value == site.input) input.features = features;
    }
  }
  return input;
}

Cost Input::cost(const Load& load, Phase phase) const {
  Cost cost;
  if (norm != nullptr) {
    cost.scratch = load.operands(norm->size);
    cost.add(phase, Unit::kValues, Norm::kValuesPerFeature * load.values(norm->size));
  }
  const Precision stored = norm != nullptr ? Precision::kFloat32 : load.position.precision;
  if (load.position.ranks > 1)
    cost.scratch += 2 * padded_bytes(features.rows(), load.widest, stored);
  return cost.add(phase, Unit::kGatheredBytes,
                  load.gathered(load.values(features.rows() * bytes_per_value(stored))));
}

// A value that a norm reads stays in float32. The others are rounded as GEMMs read them.
BlockExecutor::ValueShapes BlockExecutor::value_shapes(const RankPosition& position,
                                                       const Architecture& model,
                                                       std::span<const BlockSpec> blocks) {
  const Sharding sharding(position, model);
  ValueShapes shapes;
  for (const BlockSpec& block : blocks) {
    for (const Site& site : block.sites) {
      if (site.norm && site.input != kResidual) shapes.at(site.input).second = Precision::kFloat32;
      for (const auto& [value, features] : runner_of(sharding, block, site)->writes()) {
        Index& most = shapes.try_emplace(value, 0, position.precision).first->second.first;
        most = std::max(most, features.of(position.rank).size());
      }
    }
  }
  return shapes;
}

StoreBytes BlockExecutor::store_bytes(const Load& load) {
  StoreBytes bytes;
  for (const auto& [value, shape] : value_shapes(load.position, load.model, load.model.blocks))
    bytes += load.store(shape.first, shape.second);
  for (const Rope& rope : kinds_of_rope(load.model.blocks)) {
    const Index table = load.floats(2 * std::ssize(rope.frequencies));
    bytes += {table, table};
  }
  return bytes;
}

BlockExecutor::BlockExecutor(Worker worker, const Architecture& model,
                             std::span<const BlockSpec> blocks, Batches batches,
                             ActivationPool& pool)
    : worker_(worker), batches_(batches), sharding_(worker, model) {
  const Index slots = blocks.front().is_expert ? 1 : ActivationStore::kSlots;
  for (const auto& [value, shape] : value_shapes(RankPosition::of(worker), model, blocks))
    values_.try_emplace(value, worker.device, batches, shape.first, shape.second, pool, slots);
  for (const Rope& rope : kinds_of_rope(blocks)) ropes_.emplace_back(worker.device, rope, batches);
}

void BlockExecutor::for_each_gathered(const Block& block, const Input& input,
                                      ActivationStore& residual, Range batches,
                                      const std::function<void(Index, Operand, Operand)>& visit) {
  Backend& device = worker_.device;
  ActivationStore& own = store_of(input.value, residual);
  const Index tokens = widest(batches_);
  const Index size = input.norm != nullptr ? input.norm->size : 0;
  const Buffer<std::byte> normalized = padded_buffer(device, size, tokens, worker_.precision);
  const auto hand_over = [&](Index batch, Operand whole) {
    if (input.norm == nullptr) return visit(batch, whole, whole);
    const Operand result = padded_view(normalized, size, whole.columns, worker_.precision);
    block.norm(*input.norm).apply(device, whole.floats().row_range({0, size}), result);
    visit(batch, result, whole);
  };
  if (worker_.cluster.size() == 1) {
    for (Index batch = batches.begin; batch < batches.end; ++batch)
      hand_over(batch, own.read(batch));
    return;
  }
  const Index features = input.features.rows();
  const std::array gathered{padded_buffer(device, features, tokens, own.precision()),
                            padded_buffer(device, features, tokens, own.precision())};
  const auto whole = [&](Index batch) {
    return padded_view(gathered[batch % 2], features, batches_[batch].size(), own.precision());
  };
  const auto start = [&](Index batch) -> Completion {
    if (batch == batches.end) return [] {};
    return all_gather_rows(worker_, input.features, own.read(batch), whole(batch));
  };
  Completion arriving = start(batches.begin);
  for (Index batch = batches.begin; batch < batches.end; ++batch) {
    std::exchange(arriving, start(batch + 1))();
    hand_over(batch, whole(batch));
  }
}

void BlockExecutor::for_each_input(const Block& block, const Input& input,
                                   ActivationStore& residual, Range batches,
                                   const InputVisit& visit) {
  for_each_gathered(block, input, residual, batches,
                    [&](Index batch, Operand read, Operand /*whole*/) { visit(batch, read); });
}

InputStatistics BlockExecutor::observe(const Block& block, const Site& site,
                                       ActivationStore& residual, Range batches, bool with_hessian,
                                       const InputVisit& also) {
  const Input input = Input::of(sharding_, *block.spec, site);
  const Range own = input.features.of(worker_.cluster.rank()).overlap({0, site.columns()});
  FeatureObserver features(worker_, own.size());
  std::optional<HessianObserver> hessian;
  if (with_hessian)
    hessian.emplace(worker_, site.columns(), sharding_.tile_sizes().hessian_rows, batches_);
  if (with_hessian || also || site.norm) {
    for_each_input(block, input, residual, batches, [&](Index batch, Operand read) {
      features.add(read.row_range(own), batches_[batch].part);
      if (hessian) hessian->add(read, batches_[batch].part);
      if (also) also(batch, read);
    });
  } else {  // Nothing needs another rank's features.
    for (Index batch = batches.begin; batch < batches.end; ++batch)
      features.add(store_of(site.input, residual).read(batch), batches_[batch].part);
  }
  Buffer<float> sums = hessian ? std::move(*hessian).finish() : Buffer<float>();
  return {features.finish(), std::move(sums)};
}

Cost BlockExecutor::observe_cost(const Load& load, const BlockSpec& block, const Site& site,
                                 bool with_hessian) {
  const Input input = Input::of(load.sharding, block, site);
  Cost cost = FeatureObserver::cost(load, load.own(input.features));
  const Cost reading = with_hessian || site.norm ? input.cost(load, Phase::kStatistics) : Cost();
  if (!with_hessian) return cost.then(reading).keeping(0);
  const Cost hessian = HessianObserver::cost(load, site.columns(), block.is_expert, reading);
  return cost.then(hessian).keeping(hessian.held);
}

void BlockExecutor::advance(const Block& block, const Site& site, ActivationStore& residual,
                            const Watchers& watchers) {
  const Projector projector(worker_, block.linears_of(site), widest(batches_));
  const auto for_each_batch = [&](const std::function<void(const SiteBatch&)>& visit) {
    const auto offer = [&](Index batch, Operand input, Operand whole) {
      visit({batch, input.columns, whole, [&](const std::vector<Matrix>& outputs, float beta) {
               projector.project(input, outputs, beta);
               if (watchers.outputs) watchers.outputs(batch, outputs);
             }});
    };
    for_each_gathered(block, Input::of(sharding_, *block.spec, site), residual,
                      {0, std::ssize(batches_)}, offer);
  };
  const auto store = [&](ValueId value) -> ActivationStore& { return store_of(value, residual); };
  runner_of(sharding_, *block.spec, site)
      ->run({worker_, batches_, block, ropes_, watchers.cache, store, for_each_batch});
}

Cost BlockExecutor::advance_cost(const Load& load, const BlockSpec& block, const Site& site) {
  Cost cost = runner_of(load.sharding, block, site)->cost(load);
  const Precision precision = load.position.precision;
  for (const Partition& layer : load.sharding.linears(block, site)) {
    const Index rows = load.own(layer);
    if (needs_copy(site.columns(), precision))
      cost.held += padded_bytes(rows, site.columns(), precision);
    cost.add(Phase::kForward, Unit::kGemmFlops, 2 * load.values(rows * site.columns()));
  }
  const Cost reading = Input::of(load.sharding, block, site).cost(load, Phase::kForward);
  return (cost += reading.keeping(reading.peak())).keeping(0);
}

}  // namespace shardpress
