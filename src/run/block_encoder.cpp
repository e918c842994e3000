#include "run/block_encoder.h"

namespace shardpress {

void BlockEncoder::add(const CompressedLayer& layer, TensorPieces& pieces) const {
  const Linear& linear = *layer.linear;
  const LinearSpec& spec = *linear.spec;
  if (const std::optional<QuantizedLayout> layout = plan_.layout_of(spec.module)) {
    layout->store(worker_.device, spec, linear.rows.begin, *layer.quantized, layer.input_scale,
                  pieces);
  } else if (plan_.method.changes(spec.module)) {
    pieces.emplace(spec.weight(),
                   store_floats(worker_.device, linear.values.span(), model_.weight_type(spec)));
  }
}

void BlockEncoder::add(const Block& block, const BlockOutcome& outcome,
                       TensorPieces& pieces) const {
  if (plan_.method.smoothing && worker_.group() == 0) {
    for (const auto& [name, values] : smoothed_values(block, worker_.cluster.is_root()))
      pieces.emplace(name, store_floats(worker_.device, values, vector_type(model_, name)));
  }
  if (!outcome.cache_scales || !worker_.cluster.whole().is_root()) return;
  const auto [keys, values] = *outcome.cache_scales;
  pieces.emplace(key_scale_name(*block.spec), narrow(std::array{keys}, plan_.method.type));
  pieces.emplace(value_scale_name(*block.spec), narrow(std::array{values}, plan_.method.type));
}

}  // namespace shardpress
