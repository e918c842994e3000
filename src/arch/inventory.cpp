#include "arch/inventory.h"

#include <map>
#include <set>

namespace shardpress {
namespace {

Inventory described_by(const Architecture& model) {
  Inventory inventory{.heads = model.heads, .kv_heads = model.kv_heads, .by_names = false};
  for (const BlockSpec& block : model.blocks) {
    inventory.blocks.push_back(block.prefix);
    for (const Site site : block.sites()) inventory.sets.push_back({block.linears[site]});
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

bool predicts_further_tokens(const Fields& config, const std::string& name) {
  if (name.find("mtp") != name.npos) return true;
  // There the count is the encoder's.
  if (config.flag("is_encoder_decoder", false)) return false;
  const Index number = block_of(name).value().number;
  const Index blocks = count_or(text_config(config), "num_hidden_layers", 0);
  return blocks > 0 && number >= blocks;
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

Fields text_config(const Fields& config) {
  return config.has("text_config") ? config.object("text_config") : config;
}

Inventory take_inventory(const Fields& config, const Architecture* architecture,
                         std::vector<TensorShape> matrices) {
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
  std::erase_if(matrices, [&](const TensorShape& matrix) {
    return described.contains(matrix.name) || !is_block_linear(matrix.name);
  });
  std::ranges::sort(matrices, comes_before, &TensorShape::name);
  std::map<std::string, std::size_t> set_named;
  for (const TensorShape& matrix : matrices) {
    refuse_conv1d(config, matrix);
    const std::string module = matrix.name.substr(0, matrix.name.rfind('.'));
    const auto [entry, is_new] = set_named.try_emplace(fused_name(module), inventory.sets.size());
    if (is_new) {
      inventory.sets.push_back({.on_request = architecture != nullptr ||
                                              !tower_of(module).empty() ||
                                              predicts_further_tokens(config, module)});
    }
    inventory.sets[entry->second].layers.push_back({module, matrix.shape[0], matrix.shape[1]});

    const std::string block = block_of(module).value().prefix;
    if (tower_of(module).empty() && std::ranges::count(inventory.blocks, block) == 0) {
      inventory.blocks.push_back(block);
    }
  }
  return inventory;
}

}  // namespace shardpress
