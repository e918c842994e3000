// From the keys of a GGUF file to a config. What llama.cpp does without a key is spelled out here.

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "formats/gguf/architectures.h"
#include "io/tensor_file.h"

namespace shardpress {

namespace {

Json keys_under(const Json& all, const std::string& prefix) {
  Json own = Json::object();
  for (const auto& each : all.items()) {
    if (each.key().starts_with(prefix)) own[each.key().substr(prefix.size())] = each.value();
  }
  return own;
}

class ConfigOfKeys {
 public:
  explicit ConfigOfKeys(const GgufDescription& file)
      : file_(file),
        kind_(gguf_architecture_named(Fields(file.keys, file.file))),
        own_(keys_under(file.keys, std::string(kind_.name) + ".")),
        keys_(own_, file.file, std::string(kind_.name) + "."),
        blocks_(keys_.count_up_to(limits::kBlocks, "blocks", "block_count") -
                std::clamp<Index>(keys_.integer("nextn_predict_layers", 0), 0, limits::kBlocks)),
        hidden_(keys_.count("embedding_length")),
        heads_(keys_.count("attention.head_count")),
        head_size_(keys_.count("attention.key_length", hidden_ / heads_)) {}

  [[nodiscard]] Json make() && {
    add_common();
    const std::string_view name = kind_.name;
    if (keys_.integer("expert_count", 0) > 0) add_experts();
    if (name == "llama" || name.starts_with("granite")) add_llama();
    if (name == "gemma3") add_gemma();
    if (name == "deepseek2") add_latents();
    if (name == "deepseek2" || name == "glm4moe") add_sigmoid_router();
    if (name == "glm4moe" || name.starts_with("qwen35")) add_partial_rope();
    if (name == "gpt-oss") add_windows(2);
    if (name.starts_with("qwen35")) add_scans();
    return std::move(config_);
  }

 private:
  [[nodiscard]] bool has(const std::string& tensor) const {
    return file_.shapes.contains("blk.0." + tensor);
  }

  [[nodiscard]] Json rope() const {
    Json rope{{"rope_type", "default"}, {"rope_theta", keys_.positive("rope.freq_base", 1e4)}};
    const std::string type = keys_.text("rope.scaling.type", "linear");
    const double factor = keys_.number("rope.scaling.factor", 0);
    if (!file_.rope_factors.empty()) {
      rope.update({{"rope_type", "longrope"},
                   {"short_factor", file_.rope_factors},
                   {"long_factor", file_.rope_factors},
                   {"original_max_position_embeddings", keys_.count("context_length")},
                   {"factor", 1.0},
                   {"attention_factor", 1.0}});
    } else if (type != "none" && factor > 0) {
      rope.update({{"rope_type", type}, {"factor", factor}});
    }
    if (rope["rope_type"] != "yarn") return rope;
    rope.update(
        {{"original_max_position_embeddings",
          keys_.count("rope.scaling.original_context_length", keys_.count("context_length"))},
         {"beta_fast", keys_.positive("rope.scaling.yarn_beta_fast", 32)},
         {"beta_slow", keys_.positive("rope.scaling.yarn_beta_slow", 1)},
         {"truncate", keys_.flag("rope.scaling.yarn_truncate", true)}});
    if (keys_.has("rope.scaling.attn_factor")) {
      rope["attention_factor"] =
          keys_.positive("rope.scaling.attn_factor") * (1 + 0.1 * std::log(factor));
    }
    if (kind_.name == "deepseek2") {
      const auto weight =
          static_cast<float>(10 * keys_.number("rope.scaling.yarn_log_multiplier", 0));
      rope["mscale"] = rope["mscale_all_dim"] = weight != 0 ? weight : 1;
    }
    return rope;
  }

  void add_common() {
    const auto table = file_.shapes.find("token_embd.weight");
    if (table == file_.shapes.end())
      throw InputError(file_.file, "has no tensor 'token_embd.weight'", kGetFileAgain);
    const bool is_wrapped = kind_.name == "gemma3" || kind_.name.starts_with("qwen35");
    config_ = {{"model_type", std::string(kind_.model_types.front()) + (is_wrapped ? "_text" : "")},
               {"architectures", Json::array({std::string(kind_.class_stem) + "ForCausalLM"})},
               {"vocab_size", table->second.front()},
               {"hidden_size", hidden_},
               {"num_hidden_layers", blocks_},
               {"max_position_embeddings", keys_.count("context_length")},
               {"num_attention_heads", heads_},
               {"num_key_value_heads", keys_.count("attention.head_count_kv", heads_)},
               {"head_dim", head_size_},
               {"rms_norm_eps", keys_.number("attention.layer_norm_rms_epsilon")},
               {"tie_word_embeddings", !file_.shapes.contains("output.weight")},
               {"rope_parameters", rope()}};
    if (keys_.integer("feed_forward_length", 0) > 0)
      config_["intermediate_size"] = keys_.count("feed_forward_length");
    const Fields all(file_.keys, file_.file);
    for (const auto& [theirs, ours] :
         {std::pair{"bos", "bos"}, {"eos", "eos"}, {"padding", "pad"}}) {
      const std::string key = std::string("tokenizer.ggml.") + theirs + "_token_id";
      config_[std::string(ours) + "_token_id"] = all.has(key) ? Json(all.integer(key)) : Json();
    }
  }

  void add_experts() {
    const bool is_qwen = kind_.name.starts_with("qwen");
    const bool is_routed = kind_.name == "deepseek2" || kind_.name == "glm4moe";
    config_[is_qwen     ? "num_experts"
            : is_routed ? "n_routed_experts"
                        : "num_local_experts"] = keys_.count("expert_count");
    config_["num_experts_per_tok"] = keys_.count("expert_used_count");
    if (is_qwen || is_routed || kind_.name == "gpt-oss") {
      config_[kind_.name == "gpt-oss" ? "intermediate_size" : "moe_intermediate_size"] =
          keys_.count("expert_feed_forward_length");
    }
    if (kind_.name == "qwen3moe") config_["norm_topk_prob"] = true;
    if (kind_.name == "qwen35moe")
      config_["shared_expert_intermediate_size"] = keys_.count("expert_shared_feed_forward_length");
    if (kind_.name == "llama")
      config_.update(
          {{"model_type", "mixtral"}, {"architectures", Json::array({"MixtralForCausalLM"})}});
  }

  void add_llama() {
    config_.update({{"attention_bias", has("attn_q.bias")}, {"mlp_bias", has("ffn_up.bias")}});
    if (kind_.name == "llama") return;
    config_.update({{"attention_multiplier", keys_.positive("attention.scale")},
                    {"embedding_multiplier", keys_.positive("embedding_scale")},
                    {"residual_multiplier", keys_.positive("residual_scale")},
                    {"logits_scaling", keys_.positive("logit_scale")}});
  }

  [[nodiscard]] Json layer_types(Index period, const char* other) const {
    Json types = Json::array();
    for (Index i = 1; i <= blocks_; ++i)
      types.push_back(i % period == 0 ? "full_attention" : other);
    return types;
  }

  void add_windows(Index usual_period) {
    const Index window = keys_.integer("attention.sliding_window", 0);
    config_["layer_types"] =
        layer_types(window > 0 ? keys_.count("attention.sliding_window_pattern", usual_period) : 1,
                    "sliding_attention");
    if (window > 0) config_["sliding_window"] = window;
  }

  void add_gemma() {
    constexpr Index kBlocksOf27B = 62;
    add_windows(6);
    config_["query_pre_attn_scalar"] = blocks_ == kBlocksOf27B ? hidden_ / heads_ : head_size_;
    config_["rope_parameters"] = {
        {"full_attention", rope()},
        {"sliding_attention",
         {{"rope_type", "default"}, {"rope_theta", keys_.positive("rope.freq_base_swa", 1e4)}}}};
    if (keys_.number("final_logit_softcapping", 0) > 0)
      config_["final_logit_softcapping"] = keys_.number("final_logit_softcapping");
  }

  void add_latents() {
    const Index rotated = keys_.count("rope.dimension_count");
    const Index queries = keys_.integer("attention.q_lora_rank", 0);
    config_.erase("head_dim");
    config_.update({{"num_key_value_heads", heads_},
                    {"q_lora_rank", queries > 0 ? Json(queries) : Json()},
                    {"kv_lora_rank", keys_.count("attention.kv_lora_rank")},
                    {"qk_rope_head_dim", rotated},
                    {"qk_nope_head_dim", keys_.count("attention.key_length_mla") - rotated},
                    {"v_head_dim", keys_.count("attention.value_length_mla")}});
  }

  void add_sigmoid_router() {
    constexpr Index kSigmoid = 2;
    if (keys_.integer("expert_gating_func", kind_.name == "glm4moe" ? kSigmoid : 1) != kSigmoid) {
      throw keys_.error("expert_gating_func", "is not the sigmoid, and only that can be read",
                        "give the model's original checkpoint");
    }
    const Index groups = std::max<Index>(keys_.integer("expert_group_count", 1), 1);
    const double scale = keys_.number("expert_weights_scale", 0);
    config_.update({{"first_k_dense_replace", keys_.integer("leading_dense_block_count", 0)},
                    {"n_shared_experts", keys_.integer("expert_shared_count", 0)},
                    {"n_group", groups},
                    {"topk_group", groups > 1 ? keys_.count("expert_group_used_count") : 1},
                    {"routed_scaling_factor", scale != 0 ? scale : 1},
                    {"norm_topk_prob", keys_.flag("expert_weights_norm", false)}});
    if (kind_.name == "glm4moe")
      config_.update(
          {{"attention_bias", has("attn_q.bias")}, {"use_qk_norm", has("attn_q_norm.weight")}});
  }

  void add_partial_rope() {
    config_["rope_parameters"]["partial_rotary_factor"] =
        keys_.positive("rope.dimension_count") / static_cast<double>(head_size_);
  }

  void add_scans() {
    std::vector<Index> sections = keys_.sizes("rope.dimension_sections");
    sections.resize(3);
    config_["rope_parameters"]["mrope_section"] = sections;
    config_.update({{"layer_types",
                     layer_types(keys_.count("full_attention_interval", 4), "linear_attention")},
                    {"linear_conv_kernel_dim", keys_.count("ssm.conv_kernel")},
                    {"linear_key_head_dim", keys_.count("ssm.state_size")},
                    {"linear_value_head_dim", keys_.count("ssm.state_size")},
                    {"linear_num_key_heads", keys_.count("ssm.group_count")},
                    {"linear_num_value_heads", keys_.count("ssm.time_step_rank")}});
  }

  const GgufDescription& file_;
  const GgufArchitecture& kind_;
  Json own_;
  Fields keys_;
  Index blocks_;
  Index hidden_;
  Index heads_;
  Index head_size_;
  Json config_;
};

}  // namespace

Json config_of_gguf(const GgufDescription& file) { return ConfigOfKeys(file).make(); }

Architecture describe_gguf(const GgufDescription& file, const Json& config) {
  Index count = 0;
  for (const auto& [name, shape] : file.shapes) count += shape.size() == 3 ? shape.front() : 1;
  if (count > limits::kTensors)
    refuse_excess(file.file, "the checkpoint", limits::kTensors, "tensors", kCopyModelAgain);
  return describe_architecture(
      Fields(config, file.file),
      {.contains = [](const std::string&) { return false; }, .count = count});
}

}  // namespace shardpress
