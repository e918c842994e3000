#include "runtime/block.h"

#include "device/kernels/kernel.h"
#include "runtime/sharding.h"

namespace shardpress {
namespace {

constexpr Index kFloatsPerRead = Index{1} << 19;

Linear allocate_linear(Worker worker, const StoredModel& model, const LinearSpec& spec,
                       const Partition& partition) {
  const Range rows = partition.of(worker.cluster.rank());
  Linear linear{&spec, partition, rows, Buffer<float>(worker.device, rows.size() * spec.columns)};
  if (spec.has_bias) linear.bias = Buffer(worker.device, model.read_rows(spec.bias(), rows));
  linear.input_quantizer = model.input_quantizer(spec);
  return linear;
}

Router read_router(Worker worker, const StoredModel& model, const MixtureSpec& mixture) {
  const Index experts = std::ssize(mixture.experts);
  const Index hidden = model.architecture().hidden;
  Router router{padded_buffer(worker.device, experts, hidden, worker.precision)};
  router.weights = padded_view(router.values, experts, hidden, worker.precision);
  const Buffer weights(worker.device, model.read_rows(mixture.router, {0, experts}));
  worker.device.launch(Convert{dense_view(weights, experts, hidden), router.weights});
  if (mixture.bias) {  // Loaders keep it as it is stored, whatever the model's type.
    const Checkpoint& source = model.checkpoint();
    router.bias =
        Buffer(worker.device, source.read_floats(source.tensor(mixture.bias->name), {0, experts}));
  }
  return router;
}

}  // namespace

WeightOperand operand_of(Worker worker, const Linear& linear) {
  const Matrix own = linear.weights();
  if (!needs_copy(own.columns, worker.precision)) return {&linear, {}, own};
  WeightOperand factor{&linear,
                       padded_buffer(worker.device, own.rows, own.columns, worker.precision)};
  factor.weights = padded_view(factor.copy, own.rows, own.columns, worker.precision);
  worker.device.launch(Convert{own, factor.weights});
  return factor;
}

Norm::Norm(Backend& device, const StoredModel& model, const NormSpec& spec)
    : weight_(device, model.read_rows(spec.module + ".weight", {0, spec.size})),
      epsilon_(spec.epsilon.value_or(model.architecture().norm_epsilon)) {
  if (spec.centered) bias_ = Buffer(device, model.read_rows(spec.module + ".bias", {0, spec.size}));
}

void Norm::apply(Backend& device, Matrix input, Operand output) const {
  device.launch(Normalize{input, output, weight_.size(), weight_.data(), bias_.data(), epsilon_});
}

Block allocate_block(Worker worker, const StoredModel& model, const BlockSpec& spec) {
  const auto read_norm = [&](const std::optional<NormSpec>& norm) {
    return norm ? std::optional(Norm(worker.device, model, *norm)) : std::nullopt;
  };
  Block block{.spec = &spec,
              .query_norm = read_norm(spec.query_norm),
              .key_norm = read_norm(spec.key_norm)};
  std::ranges::transform(spec.norms_before, block.norms_before.begin(), read_norm);
  std::ranges::transform(spec.norms_after, block.norms_after.begin(), read_norm);
  if (spec.mixture) block.router = read_router(worker, model, *spec.mixture);
  if (!spec.is_expert()) {
    block.key_quantizer = model.cache_quantizer(key_scale_name(spec));
    block.value_quantizer = model.cache_quantizer(value_scale_name(spec));
  }
  Sharding(worker, model.architecture())
      .for_each_linear(spec, [&](Site site, const LinearSpec& linear, const Partition& rows) {
        block.linears[site].push_back(allocate_linear(worker, model, linear, rows));
      });
  return block;
}

Index rows_per_read(Index columns) { return round_up(ceil_div(kFloatsPerRead, columns), 16); }

}  // namespace shardpress
