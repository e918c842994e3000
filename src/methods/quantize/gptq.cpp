#include "methods/quantize/gptq.h"

#include "device/kernels/kernel.h"

namespace shardpress {

void apply_gptq(Backend& device, const CholeskyFactor& hessian, Matrix weights, Index tile,
                const QuantizedRows& scales, const GptqOptions& how) {
  const Tiles tiles(device, weights, tile);
  const Tiles errors(device, weights, tile);
  std::optional<Tiles> shifts;
  if (how.search != nullptr) shifts.emplace(device, weights, tile);
  tiles.assign(weights, hessian.order());

  const Index block_columns = shifts ? scales.group_size() : kBlockColumns;
  for_each_block_backwards(weights.columns, block_columns, [&](Range block) {
    hessian.carry_into(errors, block);
    const GptqBlock step{.tiles = tiles.all(),
                         .errors = errors.all(),
                         .factor = hessian.factor(),
                         .block = block,
                         .order = hessian.order(),
                         .scales = tiled(scales),
                         .keep_zeros = how.keep_zeros,
                         .moves = how.moves};
    if (shifts) {
      hessian.find_shifts(device, errors, block, *shifts);
      device.launch(SearchGptqScales{step, shifts->all(), how.search->candidates(scales)});
    }
    device.launch(step);
  });
  tiles.copy_to(weights, hessian.order());
}

Cost gptq_cost(const LayerShape& layer, bool searches) {
  Cost cost = solver_pass_cost(layer, searches ? 3 : 2);
  return searches ? cost += ScaleSearch::cost(layer, true) : cost;
}

}  // namespace shardpress
