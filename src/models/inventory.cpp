#include "models/inventory.h"

#include <map>
#include <set>

namespace shardpress {
namespace {

Inventory described_by(const Architecture& model) {
  Inventory inventory{.by_names = false};
  if (const AttentionOp* attention = model.attention()) {
    inventory.heads = attention->heads;
    inventory.kv_heads = attention->kv_heads;
  }
  for (const BlockSpec& block : model.blocks) {
    inventory.blocks.push_back(block.prefix);
    for (const Site& site : block.sites) inventory.sets.push_back({site.linears});
  }
  return inventory;
}

// Some configs give a list, with a value for each stage.
Index count_or(const Fields& config, const std::string& key, Index fallback) {
  try {
    return config.count(key, fallback);
  } catch (const InputError&) {
    return fallback;
  }
}

// A few outputs, or a width that no group divides, mark a layer that only mixes or gates.
bool is_tiny_mixer(const FusedSet& set) {
  constexpr Index kLeastSide = 16;
  const LinearSpec& layer = set.layers.front();
  const bool has_output_per_head = layer.rows < 128 && layer.columns >= 32 * layer.rows;
  return set.layers.size() == 1 && !is_customary(layer.module) &&
         experts_of(layer.module).empty() &&
         (layer.rows < kLeastSide || has_output_per_head || layer.columns % kLeastSide != 0);
}

bool has_layer_among(const FusedSet& set, std::span<const std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) {
    const std::string holder = "." + std::string(ending) + ".";
    return std::ranges::any_of(set.layers, [&](const LinearSpec& layer) {
      return (layer.module + ".").find(holder) != std::string::npos;
    });
  });
}

// What the names start with in blocks that have no number, as a draft model's only one may.
std::set<std::string> unnumbered_blocks(const std::vector<TensorShape>& matrices) {
  std::set<std::string> prefixes;
  for (const TensorShape& matrix : matrices) {
    const std::size_t at = matrix.name.find(".self_attn.");
    if (at != std::string::npos && !block_of(matrix.name) && tower_of(matrix.name).empty())
      prefixes.insert(matrix.name.substr(0, at + 1));
  }
  return prefixes;
}

// Empty unless the matrix is a linear layer of a block.
std::string block_of_linear(const std::string& name, const std::set<std::string>& unnumbered) {
  for (const std::string_view part : parts_of(name)) {
    std::string prefix = name.substr(0, part.data() + part.size() + 1 - name.data());
    if (unnumbered.contains(prefix)) return is_linear_within(prefix, name) ? prefix : "";
    if (is_number(part)) break;
  }
  return is_block_linear(name) ? block_of(name).value().prefix : "";
}

// GPT-2's relatives name Conv1D layers as others name linear ones. An MLP widens first.
void refuse_conv1d(const Fields& config, const TensorShape& matrix) {
  if (!matrix.name.ends_with(".c_fc.weight") || matrix.shape[0] >= matrix.shape[1]) return;
  throw config.error("model_type", "has Conv1D layers, which are known only in 'gpt2'",
                     "convert them to linear layers first");
}

}  // namespace

std::vector<const LinearSpec*> Inventory::linears() const {
  std::vector<const LinearSpec*> all;
  for (const FusedSet& set : sets) {
    for (const LinearSpec& linear : set.layers) all.push_back(&linear);
  }
  return all;
}

bool is_auxiliary(const Fields& config, const std::string& name) {
  if (!tower_of(name).empty() || is_in_draft_head(name)) return true;
  const std::optional<NumberedBlock> block = block_of(name);
  // In an encoder-decoder model the count is the encoder's.
  if (!block || config.flag("is_encoder_decoder", false)) return false;
  const Index blocks = count_or(text_config(config), "num_hidden_layers", 0);
  return blocks > 0 && block->number >= blocks;
}

Inventory take_inventory(const Fields& config, const Architecture* architecture,
                         std::vector<TensorShape> matrices,
                         std::span<const std::string_view> dense) {
  Inventory inventory;
  if (architecture != nullptr) {
    inventory = described_by(*architecture);
    if (inventory.has_conv1d()) matrices.clear();
  } else {
    inventory.heads = count_or(text_config(config), "num_attention_heads", 1);
    text_config(config).check_limit("num_attention_heads", inventory.heads, limits::kHeads,
                                    "heads");
    inventory.kv_heads = count_or(text_config(config), "num_key_value_heads", inventory.heads);
  }
  inventory.family = config.text("model_type", "");

  std::set<std::string> described;
  for (const LinearSpec* linear : inventory.linears()) described.insert(linear->weight());
  const std::set<std::string> unnumbered = unnumbered_blocks(matrices);
  std::erase_if(matrices, [&](const TensorShape& matrix) {
    return described.contains(matrix.name) || block_of_linear(matrix.name, unnumbered).empty();
  });
  // Beside numbered blocks, one without a number is a head of some kind.
  const bool has_numbered = std::ranges::any_of(matrices, [&](const TensorShape& matrix) {
    return !unnumbered.contains(block_of_linear(matrix.name, unnumbered)) &&
           !is_auxiliary(config, matrix.name);
  });
  std::ranges::sort(matrices, comes_before, &TensorShape::name);
  std::map<std::string, std::size_t> set_named;
  for (const TensorShape& matrix : matrices) {
    refuse_conv1d(config, matrix);
    const std::string module = matrix.name.substr(0, matrix.name.rfind('.'));
    const std::string block = block_of_linear(matrix.name, unnumbered);
    const auto [entry, is_new] = set_named.try_emplace(fused_name(module), inventory.sets.size());
    if (is_new) inventory.sets.emplace_back();
    FusedSet& set = inventory.sets[entry->second];
    set.layers.push_back({module, matrix.shape[0], matrix.shape[1]});
    set.on_request |= architecture != nullptr || is_auxiliary(config, module) ||
                      is_dense_by_custom(module) || (has_numbered && unnumbered.contains(block));
    if (tower_of(module).empty() && std::ranges::count(inventory.blocks, block) == 0) {
      inventory.blocks.push_back(block);
    }
  }
  for (const auto& [name, index] : set_named)
    inventory.sets[index].on_request |= is_tiny_mixer(inventory.sets[index]);
  for (FusedSet& set : inventory.sets) {
    set.by_family = !set.on_request && has_layer_among(set, dense);
    set.on_request |= set.by_family;
  }
  return inventory;
}

}  // namespace shardpress
