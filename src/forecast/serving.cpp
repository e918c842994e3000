#include "forecast/serving.h"

#include "models/inventory.h"
#include "models/tensor_names.h"
#include "models/tensor_parallel.h"

namespace shardpress {
namespace {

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
  const Split split = split_of(layer.module);
  if (split == Split::kColumns) degrees.split(layer.columns, column_unit);
  if (split == Split::kRows) degrees.split(layer.rows, row_unit);
  if (split == Split::kKeyValueHeads) degrees.split_keys(layer.rows, row_unit);
  if (last_part(layer.module) == "c_proj") degrees.split(layer.rows);  // GPT-2 transposes it.
}

}  // namespace

std::optional<std::vector<Index>> serving_degrees(const Fields& whole_config,
                                                  const std::vector<ServedLayer>& layers) {
  const Fields config = text_config(whole_config);
  const char* key = config.has("n_head") ? "n_head" : "num_attention_heads";
  if (!config.has(key)) return std::nullopt;
  const Index heads = config.count(key);
  ParallelDegrees degrees(heads, config.count("num_key_value_heads", heads));
  for (const ServedLayer& layer : layers) {
    if (tower_of(layer.module).empty()) split_layer(layer, degrees);
  }
  return degrees.all();
}

std::optional<std::vector<Index>> serving_degrees(const LogicalCheckpoint& source) {
  std::vector<ServedLayer> layers;
  for (const auto& [name, tensor] : source.tensors()) {
    if (tensor.shape.size() == 2)
      layers.push_back({tensor.module(), tensor.shape[0], tensor.shape[1], tensor.quantized});
  }
  return serving_degrees(source.checkpoint().config(), layers);
}

}  // namespace shardpress
