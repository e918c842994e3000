// From the tensors of Mistral's own format to Hugging Face's.

#include <fmt/format.h>

#include <array>

#include "base/remedies.h"
#include "formats/compressed_tensors/quantization_config.h"
#include "formats/released/mistral.h"
#include "models/inventory.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

/// Mistral's name of a module and Hugging Face's. A star is a number, which both have.
using ModuleRule = std::pair<std::string_view, std::string_view>;

constexpr auto kLanguageModules = std::to_array<ModuleRule>({
    {"tok_embeddings", "model.embed_tokens"},
    {"norm", "model.norm"},
    {"output", "lm_head"},
});
// These follow "layers.*.".
constexpr auto kBlockModules = std::to_array<ModuleRule>({
    {"attention_norm", "input_layernorm"},
    {"ffn_norm", "post_attention_layernorm"},
    {"attention.wq", "self_attn.q_proj"},
    {"attention.wk", "self_attn.k_proj"},
    {"attention.wv", "self_attn.v_proj"},
    {"attention.wo", "self_attn.o_proj"},
    {"attention.wq_a", "self_attn.q_a_proj"},
    {"attention.wq_b", "self_attn.q_b_proj"},
    {"attention.q_a_norm", "self_attn.q_a_layernorm"},
    {"attention.wkv_a_with_mqa", "self_attn.kv_a_proj_with_mqa"},
    {"attention.wkv_b", "self_attn.kv_b_proj"},
    {"attention.kv_a_norm", "self_attn.kv_a_layernorm"},
    {"feed_forward.w1", "mlp.gate_proj"},
    {"feed_forward.w2", "mlp.down_proj"},
    {"feed_forward.w3", "mlp.up_proj"},
    {"feed_forward.gate", "block_sparse_moe.gate"},
    {"feed_forward.experts.*.w1", "block_sparse_moe.experts.*.w1"},
    {"feed_forward.experts.*.w2", "block_sparse_moe.experts.*.w2"},
    {"feed_forward.experts.*.w3", "block_sparse_moe.experts.*.w3"},
    {"gate", "mlp.gate"},
    {"experts.*.w1", "mlp.experts.*.gate_proj"},
    {"experts.*.w2", "mlp.experts.*.down_proj"},
    {"experts.*.w3", "mlp.experts.*.up_proj"},
    {"shared_experts.w1", "mlp.shared_experts.gate_proj"},
    {"shared_experts.w2", "mlp.shared_experts.down_proj"},
    {"shared_experts.w3", "mlp.shared_experts.up_proj"},
    // The scale of each of these modules becomes a tensor of this name.
    {"attention.q_fake_quantizer", "self_attn.q_scale"},
    {"attention.k_fake_quantizer", "self_attn.k_scale"},
    {"attention.v_fake_quantizer", "self_attn.v_scale"},
    {"attention.kv_fake_quantizer", "self_attn.kv_scale"},
});
constexpr auto kVisionModules = std::to_array<ModuleRule>({
    {"vision_encoder.ln_pre", "vision_tower.ln_pre"},
    {"vision_encoder.patch_conv", "vision_tower.patch_conv"},
    {"vision_language_adapter.w_in", "multi_modal_projector.linear_1"},
    {"vision_language_adapter.w_out", "multi_modal_projector.linear_2"},
    {"patch_merger.merging_layer", "multi_modal_projector.patch_merger.merging_layer"},
    {"pre_mm_projector_norm", "multi_modal_projector.norm"},
});
// These follow "vision_encoder.transformer.layers.*.".
constexpr auto kVisionBlockModules = std::to_array<ModuleRule>({
    {"attention_norm", "attention_norm"},
    {"ffn_norm", "ffn_norm"},
    {"attention.wq", "attention.q_proj"},
    {"attention.wk", "attention.k_proj"},
    {"attention.wv", "attention.v_proj"},
    {"attention.wo", "attention.o_proj"},
    {"feed_forward.w1", "feed_forward.gate_proj"},
    {"feed_forward.w2", "feed_forward.down_proj"},
    {"feed_forward.w3", "feed_forward.up_proj"},
});
/// The tensors of a layer that have a row for each of its outputs.
constexpr auto kLeavesByRow =
    std::to_array<std::string_view>({"weight", "bias", "weight_packed", "weight_scale"});

class MistralNames {
 public:
  explicit MistralNames(bool has_vision) {
    const std::string wrapper = has_vision ? "language_model." : "";
    add(kLanguageModules, "", wrapper);
    add(kBlockModules, "layers.*.", wrapper + "model.layers.*.");
    if (!has_vision) return;
    add(kVisionModules, "", "");
    add(kVisionBlockModules, "vision_encoder.transformer.layers.*.",
        "vision_tower.transformer.layers.*.");
  }

  /// Hugging Face's name of a tensor; nothing if it has none.
  [[nodiscard]] std::optional<std::string> translate(const std::string& name) const {
    const std::string module = name.substr(0, name.rfind('.'));
    const auto rule = rules_.find(without_numbers(module));
    if (rule == rules_.end() || module == name || module.find('*') != module.npos)
      return std::nullopt;
    std::string result = rule->second;
    for (const std::string_view part : parts_of(module)) {
      if (is_number(part)) result.replace(result.find('*'), 1, part);
    }
    if (module.ends_with("_fake_quantizer")) return result;
    const std::string_view leaf = last_part(name);
    return result.append(".").append(leaf == "qscale_weight" ? "weight_scale"
                                     : leaf == "qscale_act"  ? "input_scale"
                                                             : leaf);
  }

 private:
  void add(std::span<const ModuleRule> rules, const std::string& from, const std::string& to) {
    for (const auto& [own, theirs] : rules)
      rules_.emplace(from + std::string(own), to + std::string(theirs));
  }

  std::map<std::string, std::string> rules_;
};

// Mistral rotates neighbouring features of a head, and Hugging Face its two halves.
LazyTensor with_rotated_halves(const std::string& name, const LazyTensor& tensor,
                               const Fields& config, const QuantizationConfig* quantization) {
  const std::string module = name.substr(0, name.rfind('.'));
  const std::string_view leaf = last_part(name);
  const bool rotates = module.ends_with(".q_proj") || module.ends_with(".k_proj");
  if (!rotates || tensor.elements() <= 1 || leaf == "weight_shape" || leaf == "weight_g_idx")
    return tensor;
  const bool is_in_tower = name.starts_with("vision_tower.");
  const Fields own = is_in_tower ? config.object("vision_config") : text_config(config);
  const Index head = own.count("head_dim");
  const Index heads = own.count(is_in_tower || module.ends_with(".q_proj") ? "num_attention_heads"
                                                                           : "num_key_value_heads");
  const QuantizedLayout* layout = quantization ? quantization->layout_of(module) : nullptr;
  const bool is_by_block = leaf == "weight_scale" && layout && layout->weights.block_rows > 1;
  // No row leaves a block that holds whole heads.
  if (is_by_block && layout->weights.block_rows % head == 0) return tensor;
  if (is_by_block || std::ranges::count(kLeavesByRow, leaf) == 0 || tensor.dtype.bits < 8) {
    throw InputError(tensor.file,
                     fmt::format("the rows of '{}' cannot be put in Hugging Face's order", name),
                     "use the model's Hugging Face copy, or its dense original");
  }
  if (head % 2 == 0 && tensor.rows() == heads * head) return even_rows_first(tensor, head);
  throw InputError(tensor.file,
                   fmt::format("'{}' has {} rows, which are not {} heads of {} rotated in pairs",
                               name, tensor.rows(), heads, head),
                   "use the params.json that belongs to these weights");
}

}  // namespace

std::optional<Path> find_mistral_weights(const ModelLocation& location) {
  const Path& folder = location.folder;
  std::error_code error;
  if (!std::filesystem::exists(folder / kParamsName, error)) return std::nullopt;
  const bool has_copy = std::filesystem::exists(folder / kConfigName, error) &&
                        Checkpoint::find_weights(folder).has_value();
  for (const char* name : {kConsolidatedName, kConsolidatedIndexName}) {
    if (location.file ? location.file->filename() == name
                      : !has_copy && std::filesystem::exists(folder / name, error)) {
      return folder / name;
    }
  }
  return std::nullopt;
}

ModelTensors read_mistral(const ModelTensors& stored) {
  const Path file = stored.folder / kParamsName;
  ModelTensors model{.folder = stored.folder, .notes = stored.notes};
  model.config = translate_params(read_json_object(file, kCopyModelAgain, limits::kSettings), file,
                                  model.notes);
  const Fields config = model.fields();
  std::optional<QuantizationConfig> quantization;
  if (config.has("quantization_config")) quantization.emplace(quantization_fields(config), file);
  const MistralNames names(config.has("vision_config"));
  for (const auto& [own, tensor] : stored.tensors) {
    const std::optional<std::string> name = names.translate(own);
    if (!name) {
      throw InputError(tensor.file,
                       "tensor '" + own + "' is no part of the model that params.json describes",
                       "use the params.json that belongs to these weights, or a Hugging Face copy");
    }
    model.add(*name,
              with_rotated_halves(*name, tensor, config, quantization ? &*quantization : nullptr));
  }
  const FloatType type = model.type();
  model.config["dtype"] = torch_name(type);
  return model;
}

}  // namespace shardpress
