#include "runtime/executor.h"

#include <algorithm>

#include "device/kernels/kernel.h"
#include "runtime/input_quantizer.h"

namespace shardpress {
namespace {

/// With any other stride, a tile's alignment would depend on its place among the rank's rows.
constexpr bool needs_copy(Index columns, Precision precision) {
  return precision != Precision::kFloat32 || columns % 4 != 0;
}

/// A site's layers as they are now, in the form that GEMMs read.
class Projector {
 public:
  Projector(Worker worker, const std::vector<Linear>& linears, Index groups, Index tokens)
      : worker_(worker), linears_(linears), groups_(groups) {
    for (const Linear& linear : linears) {
      const Matrix own = linear.weights();
      if (linear.input_quantizer && quantized_.size() == 0)
        quantized_ = padded_buffer(worker.device, groups * own.columns, tokens, worker.precision);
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
      add_gemms(i, operand, outputs[i], beta, gemms);
    }
    device.gemm(gemms);
    for (std::size_t i = 0; i < linears_.size(); ++i) {
      if (linears_[i].spec->has_bias) device.launch(AddBias{outputs[i], linears_[i].bias.data()});
    }
  }

 private:
  /// One to a tile, or to each part of a tile that lies in one run of a block-diagonal layer.
  void add_gemms(std::size_t layer, Operand input, Matrix outputs, float beta,
                 std::vector<Gemm>& gemms) const {
    const Linear& linear = linears_[layer];
    for_each_piece(linear.rows, linear.partition.tile(), [&](Range tile) {
      for (Range run{0, 1}; run.end <= groups_; run = run.shifted(1)) {
        const Range rows =
            tile.overlap(run.scaled(linear.spec->rows / groups_)).shifted(-linear.rows.begin);
        if (rows.empty()) continue;
        gemms.push_back({.a = weights_[layer].row_range(rows),
                         .b = input.row_range(run.scaled(linear.spec->columns)),
                         .c = outputs.row_range(rows),
                         .beta = beta});
      }
    });
  }

  Worker worker_;
  const std::vector<Linear>& linears_;
  Index groups_;
  std::vector<Operand> weights_;
  std::vector<Buffer<std::byte>> copies_;
  Buffer<std::byte> quantized_;
};

/// Gives the layers of a site that are stored their outputs. A GEMM writes float32, so a store in
/// another precision is filled by way of a buffer.
class StoredOutputs {
 public:
  StoredOutputs(const OpPass& pass, const Site& site)
      : pass_(pass), site_(site), buffers_(site.linears.size()) {}

  /// An output for each of the site's layers, given those for the op's.
  [[nodiscard]] std::vector<Matrix> begin(Index batch, const std::vector<Matrix>& of_op) {
    std::vector<Matrix> outputs;
    outputs.reserve(site_.linears.size());
    auto next = of_op.begin();
    for (std::size_t i = 0; i < site_.linears.size(); ++i)
      outputs.push_back(site_.stored.contains(i) ? output_of(i, batch) : *next++);
    return outputs;
  }

  void finish() {
    for (const Convert& each : std::exchange(conversions_, {})) pass_.worker.device.launch(each);
  }

 private:
  [[nodiscard]] Matrix output_of(std::size_t layer, Index batch) {
    const Index rows = pass_.block.linears_of(site_)[layer].rows.size();
    const Operand stored = pass_.store(site_.stored.at(layer)).write(batch, rows);
    if (stored.precision == Precision::kFloat32) return stored.floats();
    Buffer<float>& buffer = buffers_[layer];
    if (buffer.size() == 0)
      buffer = padded_buffer(pass_.worker.device, rows, widest(pass_.batches));
    conversions_.push_back({padded_view(buffer, rows, stored.columns), stored});
    return conversions_.back().input;
  }

  const OpPass& pass_;
  const Site& site_;
  std::vector<Buffer<float>> buffers_;
  std::vector<Convert> conversions_;
};

// Such a value stays in float32, so a GEMM writes straight to its store.
bool is_normed(const BlockSpec& block, ValueId value) {
  return std::ranges::any_of(block.sites,
                             [&](const Site& site) { return site.norm && site.input == value; });
}

Index repeats_of(const Site& site) { return site.is_for_each_stream ? site.groups : 1; }

Cost cost_of(const Load& load, std::span<const ValueOp> ops) {
  Cost cost;
  for (const ValueOp& op : ops) cost += runner_of(load.sharding, op)->cost(load).keeping(0);
  return cost;
}

}  // namespace

StoreBytes BlockExecutor::store_bytes(const Load& load) {
  StoreBytes bytes{RopeTables::bytes(load), RopeTables::bytes(load)};
  for (const auto& [value, shape] :
       value_shapes(Keeper::kExecutor, load.position, load.model, load.model.blocks, load.longest))
    bytes += load.store(shape.rows, shape.precision);
  return bytes;
}

BlockExecutor::BlockExecutor(Worker worker, const Architecture& model,
                             std::span<const BlockSpec> blocks, Batches batches,
                             ActivationPool& pool)
    : worker_(worker),
      batches_(batches),
      sharding_(worker, model),
      ropes_(worker.device, blocks, batches) {
  const Index slots = blocks.front().is_expert ? 1 : ActivationStore::kSlots;
  for (const auto& [value, shape] : value_shapes(Keeper::kExecutor, RankPosition::of(worker), model,
                                                 blocks, longest_sample(batches)))
    values_.try_emplace(value, worker.device, batches, shape.rows, shape.precision, pool, slots);
}

void BlockExecutor::for_each_input(const Block& block, const Input& input, TrackStores track,
                                   Range batches, const InputVisit& visit) {
  InputReader reader = reader_of(block, input, track, batches);
  for (Index batch = batches.begin; batch < batches.end; ++batch) {
    const Operand whole = reader.read(batch);
    for_each_piece({0, whole.rows}, whole.rows / input.groups,
                   [&](Range run) { visit(batch, whole.row_range(run)); });
  }
}

InputStatistics BlockExecutor::observe(const Block& block, const Site& site, TrackStores track,
                                       Range batches, bool with_hessian, const Driver& drive,
                                       const std::optional<ActivationQuantizer>& quantizer) {
  const Input input = Input::of(sharding_, *block.spec, site);
  const Range own = input.features.of(worker_.cluster.rank()).overlap({0, site.columns()});
  FeatureObserver features(worker_, own.size());
  std::optional<HessianObserver> hessian;
  if (with_hessian)
    hessian.emplace(worker_, site.columns(),
                    StripShape(sharding_.tile_sizes(), block.spec->is_expert), batches_);
  const InputQuantizer as_served(worker_, with_hessian ? quantizer : std::nullopt, site.columns(),
                                 widest(batches_));
  const auto add = [&](Index batch, Operand read) {
    features.add(read.row_range(own), batches_[batch].part);
    read = as_served(read);
    if (hessian) hessian->add(read, batches_[batch].part);
    return read;
  };
  if (drive) {
    InputReader reader = reader_of(block, input, track, batches);
    drive([&](Index batch) { return add(batch, reader.read(batch)); });
  } else if (with_hessian || site.groups > 1 || input.copied_rows(worker_.precision) > 0) {
    for_each_input(block, input, track, batches, add);
  } else {  // Nothing needs another rank's features.
    for (Index batch = batches.begin; batch < batches.end; ++batch)
      features.add(store_of(site.input, track).read(batch), batches_[batch].part);
  }
  Buffer<float> sums = hessian ? std::move(*hessian).finish() : Buffer<float>();
  return {features.finish(), std::move(sums)};
}

Cost BlockExecutor::observe_cost(const Load& load, const BlockSpec& block, const Site& site,
                                 bool with_hessian, const Cost& driving) {
  const Input input = Input::of(load.sharding, block, site);
  Cost cost = FeatureObserver::cost(load, load.own(input.features));
  Cost reading;
  if (with_hessian || site.groups > 1 || input.copied_rows(load.position.precision) > 0)
    reading =
        InputReader::cost(load, input, Phase::kStatistics).repeated(1 - load.held_out_share());
  reading = reading.then(driving).keeping(0);
  if (!with_hessian) return cost.then(reading).keeping(0);
  // The groups' runs are all read at once.
  const Cost hessian =
      HessianObserver::cost(load, site.columns(), block, reading.repeated(1 / real(site.groups)));
  return cost.then(hessian.repeated(real(site.groups))).keeping(hessian.held);
}

OpPass BlockExecutor::pass_of(const Block& block, TrackStores track) {
  return {worker_, batches_, block, ropes_,
          [this, track](ValueId value) -> ActivationStore& { return store_of(value, track); }};
}

void BlockExecutor::run(const Block& block, std::span<const ValueOp> ops, TrackStores track) {
  for (const ValueOp& op : ops) runner_of(sharding_, op)->run(pass_of(block, track));
}

void BlockExecutor::advance(const Block& block, const Site& site, TrackStores track,
                            const Watchers& watchers) {
  const OpPass pass = pass_of(block, track);
  const auto for_each_batch = [&](const std::function<void(const SiteBatch&)>& visit) {
    const Projector projector(worker_, block.linears_of(site), site.groups / repeats_of(site),
                              widest(batches_));
    StoredOutputs stored(pass, site);
    InputReader reader =
        reader_of(block, Input::of(sharding_, *block.spec, site), track, {0, std::ssize(batches_)});
    for (Index batch = 0; batch < std::ssize(batches_); ++batch) {
      const Operand whole = reader.read(batch);
      for (Range run{0, 1}; run.end <= repeats_of(site); run = run.shifted(1)) {
        const Operand input = whole.row_range(run.scaled(whole.rows / repeats_of(site)));
        const auto project = [&](const std::vector<Matrix>& of_op, float beta) {
          const std::vector<Matrix> outputs = stored.begin(batch, of_op);
          if (watchers.before) watchers.before(batch);
          projector.project(input, outputs, beta);
          if (watchers.outputs) watchers.outputs(batch, outputs);
          stored.finish();
        };
        visit({batch, input.columns, project, run.begin});
      }
    }
  };
  runner_of(sharding_, *block.spec, site)
      ->run({pass, watchers.cache, for_each_batch, watchers.cached});
  run(block, site.after, track);
}

Cost BlockExecutor::outside_cost(const Load& load, const BlockSpec& block) {
  Cost cost = cost_of(load, block.opening);
  return block.mixture ? cost += cost_of(load, block.mixture->after) : cost;
}

Cost BlockExecutor::advance_cost(const Load& load, const BlockSpec& block, const Site& site) {
  if (block.is_head) return {};
  Cost cost = runner_of(load.sharding, block, site)->cost(load);
  const Precision precision = load.position.precision;
  const std::vector<Partition> layers = load.sharding.linears(block, site);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const Index rows = load.own(layers[i]);
    if (needs_copy(site.columns(), precision))
      cost.held += padded_bytes(rows, site.columns(), precision);
    cost.add(Phase::kForward, Unit::kGemmFlops,
             2 * load.values(repeats_of(site) * rows * site.columns()));
    cost.add(Phase::kForward, Unit::kLibraryCalls,
             real(repeats_of(site) * ceil_div(rows, layers[i].tile()) * load.gemm_calls));
    if (!site.stored.contains(i) || precision == Precision::kFloat32 ||
        is_normed(block, site.stored.at(i)))
      continue;
    cost.held += load.floats(rows);
    cost.add(Phase::kForward, Unit::kValues, load.values(rows));
  }
  cost += InputReader::cost(load, Input::of(load.sharding, block, site), Phase::kForward);
  return cost.keeping(0) += cost_of(load, site.after);
}

}  // namespace shardpress
