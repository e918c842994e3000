#include "tools/serving.h"

#include <algorithm>
#include <numeric>
#include "arch/inventory.h"
#include "arch/tensor_names.h"

namespace shardpress {
namespace {

constexpr Index kLargestDegree = 1024;

// A degree must divide `all`, and its share of the key-value heads must divide `keys`.
struct Divisible {
  Index all;
  Index keys;

  // An extent that is cut into parts, none of which may split a unit.
  static void limit(Index& parts, Index extent, Index unit) {
    parts = std::gcd(parts, extent % unit == 0 ? extent / unit : 1);
  }

  void limit_by(const ServedLayer& layer) {
    const std::string& module = layer.module;
    const Split split = split_of(module);
    Index row_unit = 1;
    Index column_unit = 1;
    if (layer.layout) {
      const WeightFormat& format = layer.layout->weights;
      row_unit = format.block_rows;
      if (format.granularity == Granularity::kGroup || format.granularity == Granularity::kBlock) {
        column_unit = format.group_size;
      }
    }
    if (split == Split::kColumns) limit(all, layer.columns, column_unit);
    if (split == Split::kRows) limit(all, layer.rows, row_unit);
    if (split == Split::kKeyValueHeads) limit(keys, layer.rows, row_unit);
    if (last_part(module) == "c_proj") limit(all, layer.rows, 1);  // GPT-2 stores it transposed.
  }
};

}  // namespace

std::optional<std::vector<Index>> serving_degrees(const Fields& whole_config,
                                                  const std::vector<ServedLayer>& layers) {
  const Fields config = text_config(whole_config);
  const char* key = config.has("n_head") ? "n_head" : "num_attention_heads";
  if (!config.has(key)) return std::nullopt;
  const Index heads = config.count(key);
  const Index kv_heads = config.count("num_key_value_heads", heads);
  Divisible divisible{heads, kv_heads};
  for (const ServedLayer& layer : layers) {
    if (tower_of(layer.module).empty()) divisible.limit_by(layer);
  }
  std::vector<Index> degrees;
  for (Index degree = 1; degree <= std::min(divisible.all, kLargestDegree); ++degree) {
    // With more devices than key-value heads, each head is copied to several.
    const Index key_parts = degree % kv_heads == 0 ? kv_heads : degree;
    if (divisible.all % degree == 0 && divisible.keys % key_parts == 0) degrees.push_back(degree);
  }
  return degrees;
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
