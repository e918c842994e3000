// From a model's description to the keys of a GGUF file.

#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/gguf/architectures.h"
#include "models/rope.h"

namespace shardpress {

namespace {

template <class Op>
const Op* first_op(const BlockSpec& block) {
  for (const Site& site : block.sites) {
    if (const auto* op = std::get_if<Op>(&site.then)) return op;
  }
  return nullptr;
}

// The first attention that slides, or that does not; else the first of all.
const AttentionOp& attention_that(const Architecture& model, bool slides) {
  for (const BlockSpec& block : model.blocks) {
    const AttentionOp* op = block.attention();
    if (op != nullptr && (op->window > 0) == slides) return *op;
  }
  return *model.attention();
}

// llama.cpp takes the last block of each period for one of full attention.
Index period_of_full_attention(const Architecture& model) {
  const auto is_full = [](const BlockSpec& block) {
    return block.attention() != nullptr && block.attention()->window == 0;
  };
  return std::ranges::find_if(model.blocks, is_full) - model.blocks.begin() + 1;
}

void add_rope_keys(const AttentionOp& attention, Json& keys) {
  const Rope& rope = attention.rope.value();
  const RopeOrigin& origin = rope.origin;
  keys["rope.freq_base"] = origin.base;
  keys["rope.dimension_count"] = 2 * rope.frequencies.size();
  if (origin.scaling != "linear" && origin.scaling != "yarn") return;
  keys["rope.scaling.type"] = origin.scaling;
  keys["rope.scaling.factor"] = origin.factor;
  if (origin.scaling != "yarn") return;
  keys["rope.scaling.original_context_length"] = static_cast<Index>(origin.original_context);
  keys["rope.scaling.yarn_beta_fast"] = origin.beta_fast;
  keys["rope.scaling.yarn_beta_slow"] = origin.beta_slow;
  if (!origin.truncates) keys["rope.scaling.yarn_truncate"] = false;
  const double gain = rope.amplitude / (1 + 0.1 * std::log(origin.factor));
  if (attention.is_latent) {
    keys["rope.scaling.yarn_log_multiplier"] = 0.1 * origin.mscale_all_dim;
  } else if (std::abs(gain - 1) > 1e-6) {
    keys["rope.scaling.attn_factor"] = gain;
  }
}

void add_latent_keys(const Architecture& model, const AttentionOp& attention, Json& keys) {
  Index queries = 0;
  Index rank = 0;
  for (const Site& site : model.blocks.front().sites) {
    if (site.input == kQueryLatent) queries = site.columns();
    if (site.input == kKvLatent) rank = site.columns();
  }
  keys.update({{"attention.head_count_kv", 1},
               {"attention.key_length", rank + attention.common_key.count},
               {"attention.value_length", rank},
               {"attention.key_length_mla", attention.head_size},
               {"attention.value_length_mla", attention.value_size},
               {"attention.q_lora_rank", queries},
               {"attention.kv_lora_rank", rank}});
}

void add_scan_keys(const Architecture& model, const Fields& config, Json& keys) {
  const auto block = std::ranges::find_if(model.blocks, first_op<ScanOp>);
  if (block == model.blocks.end()) return;
  const ScanOp& scan = *first_op<ScanOp>(*block);
  const Fields rope =
      config.object(config.has_content("rope_scaling") ? "rope_scaling" : "rope_parameters");
  std::vector<Index> sections =
      rope.has("mrope_section") ? rope.sizes("mrope_section") : std::vector<Index>{11, 11, 10};
  sections.resize(4);
  keys.update({{"ssm.conv_kernel", scan.keys.convolution.taps()},
               {"ssm.state_size", scan.key_size()},
               {"ssm.group_count", scan.key_heads},
               {"ssm.time_step_rank", scan.heads},
               {"ssm.inner_size", scan.values.rows.count},
               {"full_attention_interval", period_of_full_attention(model)},
               {"rope.dimension_sections", sections}});
}

void add_mixture_keys(const Architecture& model, Json& keys) {
  const auto is_sparse = [](const BlockSpec& block) { return block.mixture.has_value(); };
  const auto block = std::ranges::find_if(model.blocks, is_sparse);
  if (block == model.blocks.end()) return;
  const RouterRule& rule = model.mixture()->rule;
  const Index width = first_op<ActivationOp>(block->experts().front())->width;
  const auto* shared = first_op<ActivationOp>(*block);
  keys.update({{"expert_count", block->experts().size()},
               {"expert_used_count", rule.top_k},
               {"expert_feed_forward_length", width}});
  if (block == model.blocks.begin()) keys["feed_forward_length"] = width;
  if (rule.scoring != Scoring::kSigmoid) {
    if (shared != nullptr) keys["expert_shared_feed_forward_length"] = shared->width;
    return;
  }
  keys.update({{"leading_dense_block_count", block - model.blocks.begin()},
               {"expert_gating_func", 2},
               {"expert_group_count", rule.groups},
               {"expert_group_used_count", rule.kept_groups},
               {"expert_shared_count", shared != nullptr ? shared->width / width : 0},
               {"expert_weights_scale", rule.scale},
               {"expert_weights_norm", rule.normalizes}});
}

}  // namespace

Json make_gguf_keys(const GgufArchitecture& kind, const Architecture& model, const Fields& config) {
  const AttentionOp& attention = attention_that(model, false);
  const AttentionOp& sliding = attention_that(model, true);
  Json keys{{"block_count", model.blocks.size()},
            {"context_length", model.context},
            {"embedding_length", model.hidden},
            {"vocab_size", model.vocabulary},
            {"attention.head_count", attention.heads},
            {"attention.head_count_kv", attention.kv_heads},
            {"attention.key_length", attention.head_size},
            {"attention.value_length", attention.value_size},
            {"attention.layer_norm_rms_epsilon", model.final_norm.epsilon}};
  if (const auto* mlp = first_op<ActivationOp>(model.blocks.front()))
    keys["feed_forward_length"] = mlp->width;
  add_rope_keys(attention, keys);
  if (attention.is_latent) add_latent_keys(model, attention, keys);
  add_scan_keys(model, config, keys);
  add_mixture_keys(model, keys);
  if (kind.name == "gemma3" || kind.name == "gpt-oss") {
    keys["attention.sliding_window"] = sliding.window;
    keys["attention.sliding_window_pattern"] = period_of_full_attention(model);
    keys["rope.freq_base_swa"] = sliding.rope.value().origin.base;
  } else if (sliding.window > 0) {
    // These architectures have no window, which makes no difference up to its length.
    keys["context_length"] = std::min(model.context, sliding.window);
  }
  if (model.logit_cap != 0) keys["final_logit_softcapping"] = model.logit_cap;
  if (kind.name.starts_with("granite")) {
    keys.update({{"attention.scale", attention.score_scale},
                 {"embedding_scale", model.embedding_scale},
                 {"residual_scale", first_op<ResidualOp>(model.blocks.front())->scale},
                 {"logit_scale", config.number("logits_scaling", 1)}});
  }
  Json all{{"general.architecture", kind.name}};
  for (const auto& each : keys.items())
    all[std::string(kind.name) + "." + each.key()] = each.value();
  return all;
}

std::vector<float> gguf_rope_factors(const GgufArchitecture& kind, const Architecture& model) {
  const Rope& rope = model.attention()->rope.value();
  if (kind.name != "llama" ||
      (rope.origin.scaling != "llama3" && rope.origin.scaling != "longrope"))
    return {};
  std::vector<float> factors = rope_frequencies(std::ssize(rope.frequencies), rope.origin.base);
  for (std::size_t i = 0; i < factors.size(); ++i) factors[i] /= rope.frequencies[i];
  return factors;
}

}  // namespace shardpress
