#include "plan/serving.h"

#include <map>

#include "models/fused_experts.h"
#include "models/inventory.h"
#include "models/tensor_names.h"
#include "models/tensor_parallel.h"

namespace shardpress {
namespace {

// DeepSeek-V4's two layers have no customary names.
Split serving_split(const std::string& module) {
  if (ends_with_parts(module, "attn.wq_b")) return Split::kRows;
  return ends_with_parts(module, "attn.wo_b") ? Split::kColumns : split_of(module);
}

void split_layer(const ServedLayer& layer, ParallelDegrees& degrees) {
  Index row_unit = 1;
  Index column_unit = 1;
  if (layer.layout) {
    const WeightFormat& format = layer.layout->weights;
    row_unit = format.block_rows;
    if (format.granularity == Granularity::kGroup || format.granularity == Granularity::kBlock) {
      column_unit = format.group_size;
    }
  }
  const Split split = serving_split(layer.module);
  if (split == Split::kColumns) degrees.split(layer.columns, column_unit);
  if (split == Split::kRows) degrees.split(layer.rows, row_unit);
  if (split == Split::kKeyValueHeads) degrees.split_keys(layer.rows, row_unit);
  if (last_part(layer.module) == "c_proj") degrees.split(layer.rows);  // GPT-2 transposes it.
}

// Engines cut a scan between its groups of keys, and copy only Mamba's single group.
ParallelDegrees degrees_of_block(const BlockSpec& block, Index heads) {
  const AttentionOp* attention = block.attention();
  ParallelDegrees degrees(heads, 1);
  if (attention != nullptr) degrees = {attention->heads, attention->kv_heads};
  // Fused experts are not among a checkpoint's matrices.
  if (block.mixture) degrees.split(block.experts().front().sites.back().columns());
  for (const Site& site : block.sites) {
    if (site.groups > 1) degrees.split(site.groups);
    const auto* scan = std::get_if<ScanOp>(&site.then);
    if (scan == nullptr) continue;
    degrees.split(scan->is_delta_rule() || scan->key_heads > 1 ? scan->key_heads : scan->heads);
  }
  return degrees;
}

}  // namespace

Index count_tensors(const LogicalCheckpoint& source) {
  Index count = 0;
  for (const auto& [name, tensor] : source.tensors())
    count += tensor.shape.size() == 3 && looks_like_fused_experts(name, tensor.shape)
                 ? tensor.shape[0]
                 : 1;
  return std::min(count, limits::kTensors / 3);
}

std::optional<Architecture> describe_for_serving(const Fields& config, Index tensors) {
  try {
    Architecture model = describe_architecture(
        config, {.contains = [](const std::string&) { return false; }, .count = tensors});
    if (model.cannot_run) return std::nullopt;
    return model;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::optional<std::vector<Index>> serving_degrees(const Fields& whole_config,
                                                  const std::vector<ServedLayer>& layers,
                                                  Index tensors) {
  const Fields config = text_config(whole_config);
  const char* key = config.has("n_head") ? "n_head" : "num_attention_heads";
  if (!config.has(key)) return std::nullopt;
  const Index heads = config.count(key);
  ParallelDegrees degrees(heads, config.count("num_key_value_heads", heads));
  std::map<Index, ParallelDegrees> blocks;
  if (const std::optional<Architecture> model = describe_for_serving(whole_config, tensors)) {
    for (const BlockSpec& block : model->blocks)
      blocks.emplace(std::ssize(blocks), degrees_of_block(block, heads));
  }
  for (const ServedLayer& layer : layers) {
    if (!tower_of(layer.module).empty()) continue;
    const std::optional<NumberedBlock> block = block_of(layer.module);
    const bool is_described =
        block && blocks.contains(block->number) && !is_in_draft_head(layer.module);
    split_layer(layer, is_described ? blocks.at(block->number) : degrees);
  }
  std::vector<Index> allowed = degrees.all();
  for (const auto& block : blocks)
    std::erase_if(allowed, [&](Index degree) { return !block.second.allow(degree); });
  return allowed;
}

std::optional<std::vector<Index>> serving_degrees(const LogicalCheckpoint& source) {
  std::vector<ServedLayer> layers;
  for (const auto& [name, tensor] : source.tensors()) {
    if (tensor.shape.size() == 2)
      layers.push_back({tensor.module(), tensor.shape[0], tensor.shape[1], tensor.quantized});
  }
  return serving_degrees(source.checkpoint().config(), layers, count_tensors(source));
}

}  // namespace shardpress
