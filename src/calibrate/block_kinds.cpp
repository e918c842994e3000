#include "calibrate/block_kinds.h"

#include <map>
#include <tuple>

namespace shardpress {

BlockKinds::BlockKinds(const Architecture& model, const Method& method) {
  using Layer = std::tuple<Index, Index, const Pruning*, const Quantization*, bool>;
  std::map<std::vector<Layer>, std::size_t> places;
  for (const BlockSpec* block : model.blocks_and_experts()) {
    std::vector<Layer> layers;
    for (const Site& site : block->sites) {
      for (const LinearSpec& linear : site.linears) {
        layers.emplace_back(linear.rows, linear.columns, method.pruning_of(linear.module),
                            method.quantization_of(linear.module), method.changes(linear.module));
      }
      layers.emplace_back(site.then.index(), site.after.size(), nullptr, nullptr, false);
    }
    layers.emplace_back(block->opening.size(), block->value_ops().size(), nullptr, nullptr, false);
    if (const AttentionOp* op = block->attention())
      layers.emplace_back(op->kv_heads, op->window + op->chunk, nullptr, nullptr,
                          op->indexer.has_value());
    if (block->mixture) layers.emplace_back();
    std::vector<BlockKind>& kinds = block->is_expert ? experts : blocks;
    const auto [place, is_new] = places.try_emplace(std::move(layers), kinds.size());
    if (is_new) kinds.push_back({block, 0});
    ++kinds[place->second].count;
  }
}

}  // namespace shardpress
