#include "runtime/executor.h"

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

void widen_for(const BlockSpec& block, const RankPosition& position, const Architecture& model,
               ExecutorShape& shape) {
  const Sharding sharding(position, model);
  const auto raise = [](Index& most, Index size) { most = std::max(most, size); };
  const auto own = [&](Site site) {
    return sharding.linears(block, site).front().of(position.rank).size();
  };
  const auto own_inputs = [&](Site site) {
    return block.has(site) ? sharding.inputs(block, site).of(position.rank).size() : 0;
  };
  for (const Site site : block.sites()) {
    const Index inputs = sharding.inputs(block, site).rows();
    const Precision stored = block.norms_before[site] ? Precision::kFloat32 : position.precision;
    raise(shape.inputs, inputs);
    if (position.ranks > 1) raise(shape.gathered_bytes, inputs * bytes_per_value(stored));
    if (block.norms_before[site]) raise(shape.normalized, inputs);
    if (block.norms_after[site]) raise(shape.assembled, model.hidden);
    if (block.norms_after[site] || (block.is_expert() && site == kMlpOutput))
      raise(shape.values, own(site));
  }
  raise(shape.inner, std::max(own_inputs(kAttentionOutput), own_inputs(kMlpOutput)));
  raise(shape.values, own_inputs(kMlpOutput));
  if (block.has_fused_gate()) raise(shape.assembled, own(kMlpInput));
  if (block.has_fused_gate() || block.linears[kMlpInput].size() > 1)
    raise(shape.multiplier, own_inputs(kMlpOutput));
  if (!block.has(kCacheLatent)) return;
  raise(shape.query_latent, own_inputs(kQueryLatent));
  raise(shape.cache_latent, own_inputs(kCacheLatent));
  const Index queries = own(attention_layers(block).front().first);
  raise(shape.inner, queries);
  raise(shape.values, queries);
}

}  // namespace

ExecutorShape ExecutorShape::of(const RankPosition& position, const Architecture& model,
                                std::span<const BlockSpec> blocks) {
  ExecutorShape shape;
  for (const BlockSpec& block : blocks) widen_for(block, position, model, shape);
  return shape;
}

BlockExecutor::BlockExecutor(Worker worker, const Architecture& model,
                             std::span<const BlockSpec> blocks, Batches batches,
                             ActivationPool& pool)
    : worker_(worker),
      model_(model),
      batches_(batches),
      sharding_(worker, model),
      shape_(ExecutorShape::of(RankPosition::of(worker), model, blocks)),
      inner_(worker.device, batches, shape_.inner, worker.precision, pool,
             blocks.front().is_expert() ? 1 : ActivationStore::kSlots),
      query_latent_(worker.device, batches, shape_.query_latent, Precision::kFloat32, pool),
      cache_latent_(worker.device, batches, shape_.cache_latent, Precision::kFloat32, pool),
      normalized_(
          padded_buffer(worker.device, shape_.normalized, widest(batches), worker.precision)),
      values_(padded_buffer(worker.device, shape_.values, widest(batches))),
      multiplier_(padded_buffer(worker.device, shape_.multiplier, widest(batches))),
      assembled_(padded_buffer(worker.device, shape_.assembled, widest(batches))) {
  if (!blocks.front().is_expert()) attention_.emplace(worker, model, batches);
  for (Buffer<std::byte>& buffer : gathered_) {
    buffer =
        Buffer<std::byte>(worker.device, shape_.gathered_bytes * padded_stride(widest(batches)));
  }
}

ActivationStore& BlockExecutor::source_of(Site site, ActivationStore& residual) {
  if (site == kAttentionInput || site == kMlpInput) return residual;
  if (site == kQueryLatent) return query_latent_;
  return site == kCacheLatent ? cache_latent_ : inner_;
}

Operand BlockExecutor::normalize(const Norm& norm, Operand whole) const {
  const Index size = norm.weight().size();
  const Operand input = padded_view(normalized_, size, whole.columns, worker_.precision);
  norm.apply(worker_.device, whole.floats().row_range({0, size}), input);
  return input;
}

void BlockExecutor::for_each_gathered(const Partition& owners, ActivationStore& own, Range batches,
                                      const InputVisit& visit) {
  if (worker_.cluster.size() == 1) {
    for (Index batch = batches.begin; batch < batches.end; ++batch) visit(batch, own.read(batch));
    return;
  }
  std::array<Operand, 2> whole;
  const auto start = [&](Index batch) -> Completion {
    if (batch == batches.end) return [] {};
    const Operand rows = own.read(batch);
    whole[batch % 2] =
        padded_view(gathered_[batch % 2], owners.rows(), rows.columns, rows.precision);
    return all_gather_rows(worker_, owners, rows, whole[batch % 2]);
  };
  Completion arriving = start(batches.begin);
  for (Index batch = batches.begin; batch < batches.end; ++batch) {
    std::exchange(arriving, start(batch + 1))();
    visit(batch, whole[batch % 2]);
  }
}

void BlockExecutor::for_each_input(const Block& block, Site site, ActivationStore& residual,
                                   Range batches, const InputVisit& visit) {
  const std::optional<Norm>& norm = block.norms_before[site];
  for_each_gathered(
      sharding_.inputs(*block.spec, site), source_of(site, residual), batches,
      [&](Index batch, Operand whole) { visit(batch, norm ? normalize(*norm, whole) : whole); });
}

InputStatistics BlockExecutor::observe(const Block& block, Site site, ActivationStore& residual,
                                       Range batches, bool with_hessian, const InputVisit& also) {
  const Index columns = block.spec->linears[site].front().columns;
  const Range own =
      sharding_.inputs(*block.spec, site).of(worker_.cluster.rank()).overlap({0, columns});
  FeatureObserver features(worker_, own.size());
  std::optional<HessianObserver> hessian;
  if (with_hessian)
    hessian.emplace(worker_, columns, sharding_.tile_sizes().hessian_rows, batches_);
  if (with_hessian || also || block.norms_before[site]) {
    for_each_input(block, site, residual, batches, [&](Index batch, Operand input) {
      features.add(input.row_range(own), batches_[batch].part);
      if (hessian) hessian->add(input, batches_[batch].part);
      if (also) also(batch, input);
    });
  } else {  // Nothing needs another rank's features.
    for (Index batch = batches.begin; batch < batches.end; ++batch) {
      features.add(source_of(site, residual).read(batch), batches_[batch].part);
    }
  }
  Buffer<float> sums = hessian ? std::move(*hessian).finish() : Buffer<float>();
  return {features.finish(), std::move(sums)};
}

void BlockExecutor::project(const std::vector<WeightOperand>& factors, Operand input,
                            const std::vector<Matrix>& outputs, float beta) {
  Backend& device = worker_.device;
  std::vector<Gemm> gemms;
  for (std::size_t i = 0; i < factors.size(); ++i) {
    const Linear& linear = *factors[i].linear;
    Operand operand = input;
    if (const auto& quantizer = linear.input_quantizer) {
      if (quantized_.size() == 0) {
        quantized_ = padded_buffer(device, shape_.inputs, widest(batches_), worker_.precision);
      }
      device.gemm(std::exchange(gemms, {}));  // They may read the buffer to be refilled.
      operand = padded_view(quantized_, input.rows, input.columns, worker_.precision);
      device.launch(QuantizeActivations{input, operand, *quantizer});
    }
    add_tile_gemms(factors[i].weights, operand, outputs[i], linear.partition.tile(), beta, gemms);
  }
  device.gemm(gemms);
  for (std::size_t i = 0; i < factors.size(); ++i) {
    const Linear& linear = *factors[i].linear;
    if (linear.spec->has_bias) device.launch(AddBias{outputs[i], linear.bias.data()});
  }
}

// The queries wait in the inner stream, until attention's output takes their place.
void BlockExecutor::advance_to_latents(const Block& block, Site site,
                                       const std::vector<WeightOperand>& factors,
                                       ActivationStore& residual, const Watchers& watchers) {
  const bool gives_queries = site == attention_layers(*block.spec).front().first;
  const Index rows = factors.front().weights.rows;
  for_each_input(block, site, residual, all_batches(), [&](Index batch, Operand input) {
    std::vector outputs{gives_queries ? padded_view(values_, rows, input.columns)
                                      : query_latent_.write(batch, rows).floats()};
    if (site == kAttentionInput)
      outputs.push_back(cache_latent_.write(batch, factors.back().weights.rows).floats());
    project(factors, input, outputs, 0);
    if (watchers.outputs) watchers.outputs(batch, outputs);
    if (gives_queries) worker_.device.launch(Convert{outputs.front(), inner_.write(batch, rows)});
  });
}

void BlockExecutor::advance_attention(const Block& block, Site site,
                                      const std::vector<WeightOperand>& factors,
                                      ActivationStore& residual, const Watchers& watchers) {
  AttentionStage& stage = attention_.value();
  const Index features = sharding_.heads().of(worker_.cluster.rank()).size();
  const auto attend = [&](Index batch) {
    if (batch >= 0) stage.attend(block, batch, inner_.write(batch, features), watchers.cache);
  };
  const auto visit = [&](Index batch, Operand whole) {
    const Operand input = normalize(block.norms_before[site].value(), whole);
    std::vector<Matrix> outputs = stage.projections(block, batch);
    if (site == kCacheLatent) {
      worker_.device.launch(Combine{inner_.read(batch), {}, 0, outputs.front()});
      outputs.erase(outputs.begin());
    }
    project(factors, input, outputs, 0);
    if (watchers.outputs) watchers.outputs(batch, outputs);
    stage.send(block, batch, whole.floats().row_range({input.rows, whole.rows}));
    attend(batch - 1);
  };
  for_each_gathered(sharding_.inputs(*block.spec, site), source_of(site, residual), all_batches(),
                    visit);
  attend(std::ssize(batches_) - 1);
}

void BlockExecutor::advance_mlp(const Block& block, const std::vector<WeightOperand>& factors,
                                ActivationStore& residual, const Watchers& watchers) {
  const Partition inner = sharding_.inputs(*block.spec, kMlpOutput);
  const Index features = inner.of(worker_.cluster.rank()).size();
  const bool fused = block.spec->has_fused_gate();
  for_each_input(block, kMlpInput, residual, all_batches(), [&](Index batch, Operand input) {
    const Matrix values = padded_view(values_, features, input.columns);
    const Matrix multiplier =
        fused || factors.size() > 1 ? padded_view(multiplier_, features, input.columns) : Matrix{};
    const std::vector outputs =
        fused ? std::vector{padded_view(assembled_, factors.front().weights.rows, input.columns)}
              : std::vector{values, multiplier};
    project(factors, input, outputs, 0);
    if (watchers.outputs) watchers.outputs(batch, outputs);
    if (fused) {  // A feature's gate and up are rows of different ranks.
      const auto fetch = [&](Index rows_before, Matrix into) {
        return fetch_rows(
            worker_, factors.front().linear->partition, outputs.front(),
            [&](int rank) { return inner.of(rank).shifted(rows_before); }, into);
      };
      for (const Completion& wait : {fetch(0, values), fetch(inner.rows(), multiplier)}) wait();
    }
    worker_.device.launch(
        Activate{values, multiplier, inner_.write(batch, features), model_.activation});
  });
}

void BlockExecutor::advance_output(const Block& block, Site site,
                                   const std::vector<WeightOperand>& factors,
                                   ActivationStore& residual, const Watchers& watchers) {
  Backend& device = worker_.device;
  const Linear& linear = *factors.front().linear;
  const std::optional<Norm>& norm = block.norms_after[site];
  const bool in_place = block.spec->adds_to_residual(site);
  for_each_input(block, site, residual, all_batches(), [&](Index batch, Operand input) {
    const Matrix output = in_place ? residual.update(batch).floats()
                                   : padded_view(values_, linear.rows.size(), input.columns);
    project(factors, input, {output}, in_place ? 1 : 0);
    if (watchers.outputs) watchers.outputs(batch, {output});
    if (block.spec->is_expert()) device.launch(Convert{output, residual.write(batch, output.rows)});
    if (!norm) return;
    const Matrix whole = padded_view(assembled_, model_.hidden, input.columns);
    all_gather_rows(worker_, linear.partition, output, whole)();
    norm->apply(device, whole, whole);
    const Operand sums = residual.update(batch);
    device.launch(Combine{sums, whole.row_range(linear.rows), 1, sums});
  });
}

void BlockExecutor::advance(const Block& block, Site site, ActivationStore& residual,
                            const Watchers& watchers) {
  if (!block.spec->has(site)) return;
  std::vector<WeightOperand> factors;
  for (const Linear& linear : block.linears[site]) factors.push_back(operand_of(worker_, linear));
  if (site == kMlpInput) {
    advance_mlp(block, factors, residual, watchers);
  } else if (site == kAttentionOutput || site == kMlpOutput) {
    advance_output(block, site, factors, residual, watchers);
  } else if (site == kCacheLatent || !block.spec->has(kCacheLatent)) {
    advance_attention(block, site, factors, residual, watchers);
  } else {
    advance_to_latents(block, site, factors, residual, watchers);
  }
}

void BlockExecutor::advance(const Block& block, std::span<const Site> sites,
                            ActivationStore& residual) {
  for (const Site site : sites) advance(block, site, residual);
}

}  // namespace shardpress
