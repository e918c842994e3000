#include "models/tensor_names.h"

#include <array>
#include <charconv>
#include <tuple>

namespace shardpress {
namespace {

constexpr std::array kTowerWords{"vision", "visual", "image", "audio", "projector", "connector"};
// These count only between dots and underscores, and before a block's number.
constexpr std::array<std::string_view, 18> kShortTowerWords{
    "aligner", "apm",    "clip",  "img", "merger", "mlp1",  "perceiver", "resampler", "sam",
    "siglip",  "speech", "sound", "tts", "vae",    "video", "vit",       "vpm",       "vqmodel"};
constexpr std::array kDraftWords{"mtp", "medusa", "eagle", "nextn", "draft"};
// Gates of linear attention, indexers' weights of heads, and projections around latent experts.
constexpr std::array<std::string_view, 6> kDenseLayers{
    "in_proj_a", "in_proj_b", "in_proj_ba", "weights_proj", "fc1_latent_proj", "fc2_latent_proj"};
// Modules that mix residual streams, or pool keys.
constexpr std::array kDenseWords{"altup", "hyper_connection", "compressor"};
// Matrices that are tables, or whose module is not an ordinary linear layer.
constexpr std::array kOtherWords{"emb", "norm", "router", "relative_attention_bias", "lm_head"};
constexpr std::array<std::string_view, 4> kOtherParts{"gate", "shared_expert_gate", "head", "wg"};

struct CustomaryLayer {
  /// The last parts of a module's name.
  std::string_view name;
  Split split;
  /// The first of the layers that it is fused with.
  std::string_view fused_with;
};
// The first that matches counts.
constexpr std::array<CustomaryLayer, 41> kLayers{{
    {"indexer.wk", Split::kNone},
    {"indexer.weights_proj", Split::kNone, "indexer.wk"},
    {"compressor.wkv", Split::kNone},
    {"compressor.wgate", Split::kNone, "compressor.wkv"},
    {"wkv", Split::kNone, "wq_a"},
    {"wkv_a_with_mqa", Split::kNone, "wq_a"},
    {"in_proj_z", Split::kNone, "in_proj_qkv"},
    {"in_proj_a", Split::kNone, "in_proj_b"},
    {"self_attn.b_proj", Split::kNone, "self_attn.q_proj"},
    {"self_attn.f_a_proj", Split::kNone, "self_attn.q_proj"},
    {"q_proj", Split::kRows},
    {"k_proj", Split::kKeyValueHeads, "q_proj"},
    {"v_proj", Split::kKeyValueHeads, "q_proj"},
    {"wq", Split::kRows},
    {"wk", Split::kKeyValueHeads, "wq"},
    {"wv", Split::kKeyValueHeads, "wq"},
    {"query", Split::kRows},
    {"key", Split::kKeyValueHeads, "query"},
    {"value", Split::kKeyValueHeads, "query"},
    {"q_a_proj", Split::kNone},
    {"kv_a_proj_with_mqa", Split::kNone, "q_a_proj"},
    {"q_b_proj", Split::kRows},
    {"kv_b_proj", Split::kRows},
    {"gate_proj", Split::kRows},
    {"up_proj", Split::kRows, "gate_proj"},
    {"w1", Split::kRows},
    {"w3", Split::kRows, "w1"},
    {"fc1", Split::kRows},
    {"gate_up_proj", Split::kRows},
    {"dense_h_to_4h", Split::kRows},
    {"attention.dense", Split::kColumns},
    {"self_attention.dense", Split::kColumns},
    {"self_attn.dense", Split::kColumns},
    {"o_proj", Split::kColumns},
    {"out_proj", Split::kColumns},
    {"c_proj", Split::kColumns},
    {"wo", Split::kColumns},
    {"down_proj", Split::kColumns},
    {"w2", Split::kColumns},
    {"fc2", Split::kColumns},
    {"dense_4h_to_h", Split::kColumns},
}};

const CustomaryLayer* find_layer(std::string_view module) {
  const auto* found = std::ranges::find_if(kLayers, [&](const CustomaryLayer& layer) {
    return module.ends_with(layer.name) &&
           (module == layer.name || module[module.size() - layer.name.size() - 1] == '.');
  });
  return found == kLayers.end() ? nullptr : found;
}

template <class Words>
bool has_word(std::string_view text, const Words& words) {
  return std::ranges::any_of(words, [&](const char* word) { return text.find(word) != text.npos; });
}

bool has_short_tower_word(std::string_view part) {
  for (std::size_t begin = 0; begin < part.size();) {
    const std::string_view word = part.substr(begin, part.find('_', begin) - begin);
    if (std::ranges::count(kShortTowerWords, word) > 0) return true;
    begin += word.size() + 1;
  }
  return false;
}

std::string up_to(std::string_view name, std::string_view part) {
  return std::string(name.substr(0, part.data() + part.size() - name.data()));
}

}  // namespace

std::vector<std::string_view> parts_of(std::string_view name) {
  std::vector<std::string_view> parts;
  parts.reserve(std::ranges::count(name, '.') + 1);
  for (std::size_t begin = 0; begin <= name.size(); begin += parts.back().size() + 1) {
    parts.push_back(name.substr(begin, name.find('.', begin) - begin));
  }
  return parts;
}

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool ends_with_parts(std::string_view name, std::string_view parts) {
  return name.size() > parts.size() && name.ends_with(parts) &&
         name[name.size() - parts.size() - 1] == '.';
}

bool is_number(std::string_view part) {
  return !part.empty() &&
         std::ranges::all_of(part, [](char each) { return '0' <= each && each <= '9'; });
}

std::string without_numbers(std::string_view name) {
  std::string pattern;
  for (const std::string_view part : parts_of(name)) {
    pattern.append(is_number(part) ? "*" : part).push_back('.');
  }
  pattern.pop_back();
  return pattern;
}

bool comes_before(std::string_view left, std::string_view right) {
  // Only the first part that differs counts, and sorting many names cannot afford to split each.
  const std::string_view shared(left.begin(), std::ranges::mismatch(left, right).in1);
  const auto key = [begin = shared.rfind('.') + 1](std::string_view name) {
    const std::string_view part = name.substr(begin, name.find('.', begin) - begin);
    return std::tuple(is_number(part) ? part.size() : part.npos, part, name.size());
  };
  return key(left) < key(right);
}

std::optional<NumberedBlock> block_of(std::string_view name) {
  const std::vector<std::string_view> parts = parts_of(name);
  const auto number = std::ranges::find_if(parts, is_number);
  if (number == parts.end()) return std::nullopt;
  NumberedBlock block{up_to(name, *number) + ".", 0};
  std::from_chars(number->data(), number->data() + number->size(), block.number);
  return block;
}

std::string module_of(std::string_view tensor) {
  return std::string(tensor.substr(0, tensor.rfind('.')));
}

std::string_view tower_of(std::string_view name) {
  bool is_in_block = false;
  for (const std::string_view part : parts_of(name)) {
    is_in_block |= is_number(part);
    if (has_word(part, kTowerWords) || (!is_in_block && has_short_tower_word(part))) return part;
  }
  return {};
}

std::string experts_of(std::string_view name) {
  const std::vector<std::string_view> parts = parts_of(name);
  for (std::size_t i = 0; i + 1 < parts.size(); ++i) {
    if (parts[i] == "experts" && is_number(parts[i + 1])) return up_to(name, parts[i]);
  }
  return {};
}

bool is_block_linear(std::string_view name) {
  const std::optional<NumberedBlock> block = block_of(name);
  return block && is_linear_within(block->prefix, name);
}

bool is_linear_within(std::string_view prefix, std::string_view name) {
  if (!name.ends_with(".weight")) return false;
  // A numbered step of a sequence, as in "classifier.0.weight", is no block.
  const std::string_view inside = name.substr(prefix.size());
  const std::vector<std::string_view> parts = parts_of(inside);
  return parts.size() > 1 && !has_word(inside, kOtherWords) &&
         std::ranges::count(kOtherParts, parts[parts.size() - 2]) == 0;
}

bool is_in_draft_head(std::string_view name) { return has_word(name, kDraftWords); }

bool is_dense_by_custom(std::string_view module) {
  return std::ranges::count(kDenseLayers, last_part(module)) > 0 || has_word(module, kDenseWords);
}

bool is_customary(std::string_view module) { return find_layer(module) != nullptr; }

Split split_of(std::string_view module) {
  const CustomaryLayer* layer = find_layer(module);
  return layer == nullptr ? Split::kNone : layer->split;
}

std::string fused_name(std::string_view module) {
  const CustomaryLayer* layer = find_layer(module);
  if (layer == nullptr || layer->fused_with.empty()) return std::string(module);
  return std::string(module.substr(0, module.size() - layer->name.size()))
      .append(layer->fused_with);
}

}  // namespace shardpress
