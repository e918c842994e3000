#include "runtime/block.h"

#include <numeric>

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
  if (mixture.hash_table) {
    for (const Index expert : model.read_integers(*mixture.hash_table, {0, experts}))
      router.hash_table.push_back(static_cast<std::int32_t>(expert));
  }
  return router;
}

}  // namespace

Norm::Norm(Backend& device, const StoredModel& model, const NormSpec& spec)
    : spec_(&spec), weight_(device, spec.size) {
  if (spec.gain_offset != 0) gains_ = Buffer<float>(device, spec.size);
  set_weight(device, model.read_rows(spec.weight(), {0, spec.size}));
  if (spec.centered) bias_ = Buffer(device, model.read_rows(spec.bias(), {0, spec.size}));
}

void Norm::set_weight(Backend& device, std::vector<float> weight) const {
  device.upload(std::as_bytes(std::span(weight)), weight_.data());
  if (gains_.size() == 0) return;
  for (float& each : weight) each += spec_->gain_offset;
  device.upload(std::as_bytes(std::span(weight)), gains_.data());
}

void Norm::apply(Backend& device, Matrix input, Operand output) const {
  const Index size = spec_->size / spec_->groups;
  device.launch(Normalize{input, output, size, gains(), bias_.data(), spec_->epsilon,
                          spec_->groups > 1 ? size : 0});
}

void Block::normalize(Backend& device, const NormSpec& which, Matrix input, Operand output) const {
  if (!which.is_bare()) return norm(which).apply(device, input, output);
  device.launch(Normalize{input, output, which.size, nullptr, nullptr, which.epsilon});
}

Block allocate_block(Worker worker, const StoredModel& model, const BlockSpec& spec) {
  Block block{.spec = &spec, .model = &model};
  const OpParts parts = spec.parts();
  for (const NormSpec* norm : parts.norms)
    block.norms.try_emplace(norm->module, worker.device, model, *norm);
  for (const TensorShape& tensor : parts.constants) {
    if (!block.constants.contains(tensor.name))
      block.constants.try_emplace(tensor.name, worker.device, model.read_constant(tensor.name));
  }
  if (spec.mixture) block.router = read_router(worker, model, *spec.mixture);
  if (spec.attention() != nullptr) {
    const auto [keys, values] = model.cache_quantizers(spec);
    block.key_quantizer = keys;
    block.value_quantizer = values;
  }
  const Sharding sharding(worker, model.architecture());
  for (const Site& site : spec.sites) {
    std::vector<Linear>& linears = block.linears.emplace_back();
    for (const Partition& rows : sharding.linears(spec, site))
      linears.push_back(allocate_linear(worker, model, site.linears[linears.size()], rows));
  }
  return block;
}

Index block_bytes(const Load& load, const BlockSpec& spec) {
  // Covers all that has an entry for each row or column: biases, norms and the solvers' orders.
  constexpr Index kBytesPerFeature = 64;
  // A router is read in float32, and then converted.
  Index bytes = 2 * padded_bytes(std::ssize(spec.experts()), load.model.hidden);
  const OpParts parts = spec.parts();
  for (const TensorShape& tensor : parts.constants) {
    bytes += std::reduce(tensor.shape.begin(), tensor.shape.end(), kFloatBytes, std::multiplies{});
  }
  for (const NormSpec* norm : parts.norms) bytes += 2 * norm->size * kFloatBytes;
  load.sharding.for_each_linear(spec, [&](const LinearSpec& linear, const Partition& rows) {
    bytes += load.own(rows) * linear.columns * kFloatBytes +
             std::max(load.own(rows), linear.columns) * kBytesPerFeature;
  });
  return bytes;
}

Index rows_per_read(Index columns) { return round_up(ceil_div(kFloatsPerRead, columns), 16); }

}  // namespace shardpress
