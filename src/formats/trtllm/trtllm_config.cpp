// TensorRT-LLM's config.json, from and to Hugging Face's.

#include <fmt/format.h>

#include <array>

#include "formats/trtllm/trtllm.h"
#include "formats/trtllm/trtllm_layout.h"

namespace shardpress {
namespace {

constexpr const char* kFamilies = "Llama, Mistral, Qwen2, Mixtral, ChatGLM3 and GPT-2";
constexpr double kDefaultBase = 10000;

void add_rope(const ModelTensors& model, double default_base, Json& config) {
  Json scaling = Json::object();
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (model.fields().has_content(key) && model.config.at(key).is_object())
      scaling = model.config.at(key);
  }
  const Fields parameters(scaling, model.folder / kConfigName);
  config["position_embedding_type"] = "rope_gpt_neox";
  config["rotary_base"] =
      parameters.number("rope_theta", model.fields().number("rope_theta", default_base));
  const bool is_scaled =
      parameters.text("rope_type", parameters.text("type", "default")) != "default";
  scaling.erase("rope_theta");
  config["rotary_scaling"] = is_scaled ? scaling : Json();
}

void add_llama(const ModelTensors& model, const Architecture& architecture, Json& config) {
  const BlockSpec& block = architecture.blocks.front();
  add_rope(model, block.mixture ? 1e6 : kDefaultBase, config);
  config["hidden_act"] = block.mixture ? "swiglu" : model.fields().text("hidden_act", "silu");
  config["attn_bias"] = block.sites[kQkv].linears.front().has_bias;
  if (model.fields().flag("mlp_bias", false)) config["mlp_bias"] = true;
  if (architecture.family == "qwen2") config["qwen_type"] = "qwen2";
  if (!block.mixture) return;
  constexpr int kRenormalize = 1;
  config["moe"] = {{"num_experts", block.experts().size()},
                   {"top_k", block.mixture->rule.top_k},
                   {"normalization_mode", kRenormalize}};
}

void add_chatglm(const ModelTensors& model, const Architecture& /*architecture*/, Json& config) {
  const Fields own = model.fields();
  config.update({{"chatglm_version", "chatglm3"},
                 {"position_embedding_type", "rope_gptj"},
                 {"rotary_pct", 0.5},
                 {"rotary_base", kDefaultBase * own.number("rope_ratio", 1)},
                 {"hidden_act", "swiglu"},
                 {"add_qkv_bias", own.flag("add_qkv_bias", false)},
                 {"add_bias_linear", own.flag("add_bias_linear", false)},
                 {"rmsnorm", true},
                 {"apply_query_key_layer_scaling", false}});
}

void add_gpt2(const ModelTensors& model, const Architecture& /*architecture*/, Json& config) {
  const Fields own = model.fields();
  if (!own.flag("scale_attn_weights", true) || own.flag("scale_attn_by_inverse_layer_idx", false))
    throw own.error("scale_attn_weights",
                    "or its variant by layer has no place in TensorRT-LLM's config",
                    "choose another format");
  config.update({{"position_embedding_type", "learned_absolute"},
                 {"bias", true},
                 {"hidden_act", own.text("activation_function", "gelu_new")}});
}

struct TrtllmFamily {
  std::string_view model_type;
  std::string_view architecture;
  void (*add_settings)(const ModelTensors&, const Architecture&, Json&);
};
constexpr std::array kTrtFamilies{TrtllmFamily{"llama", "LlamaForCausalLM", add_llama},
                                  TrtllmFamily{"mistral", "MistralForCausalLM", add_llama},
                                  TrtllmFamily{"qwen2", "Qwen2ForCausalLM", add_llama},
                                  TrtllmFamily{"mixtral", "MixtralForCausalLM", add_llama},
                                  TrtllmFamily{"chatglm", "ChatGLMModel", add_chatglm},
                                  TrtllmFamily{"gpt2", "GPT2LMHeadModel", add_gpt2}};

const TrtllmFamily& family_of(const Fields& config) {
  const std::string type = config.text("model_type", "");
  const auto* found = std::ranges::find(kTrtFamilies, type, &TrtllmFamily::model_type);
  if (found != kTrtFamilies.end()) return *found;
  throw config.error("model_type", "is '" + type + "', which cannot be written for TensorRT-LLM",
                     std::string("the layout is known for ") + kFamilies);
}

Index experts_in(const Fields& trt) {
  return trt.object("moe").integer("num_experts", trt.integer("moe_num_experts", 0));
}

std::string model_type_of(const Fields& trt) {
  const std::string name = trt.text("architecture");
  const bool is_llama =
      name == "LlamaForCausalLM" || name == "MistralForCausalLM" || name == "MixtralForCausalLM";
  if (is_llama && experts_in(trt) > 0) return "mixtral";
  if (is_llama) return name.starts_with("Llama") ? "llama" : "mistral";
  if (name == "Qwen2ForCausalLM" ||
      (name == "QWenForCausalLM" && trt.text("qwen_type", "") == "qwen2"))
    return "qwen2";
  if (name.starts_with("ChatGLM") && trt.text("chatglm_version", "chatglm3") == "chatglm3")
    return "chatglm";
  if ((name == "GPT2LMHeadModel" || name == "GPTForCausalLM") &&
      trt.text("position_embedding_type", "learned_absolute") == "learned_absolute")
    return "gpt2";
  throw trt.error(
      "architecture", "is '" + name + "', or a variant of it, whose ranks cannot be merged",
      std::string("the layout is known for ") + kFamilies + "; `shardpress strip` takes any");
}

}  // namespace

void check_trtllm_family(const Fields& config) { family_of(config); }

void check_trtllm_source(const Fields& config) {
  check_trtllm_family(config);
  if (const std::optional<InputError> reason = why_undescribed(config)) throw InputError(*reason);
  if (const std::optional<InputError> reason = why_unusual_decoder(config))
    throw InputError(*reason);
}

Json trtllm_config_of(const ModelTensors& model, const Architecture& architecture) {
  const TrtllmFamily& family = family_of(model.fields());
  const BlockSpec& first = architecture.blocks.front();
  const AttentionOp& attention = *first.attention();
  Json config{{"architecture", family.architecture},
              {"logits_dtype", "float32"},
              {"vocab_size", architecture.vocabulary},
              {"hidden_size", architecture.hidden},
              {"num_hidden_layers", architecture.blocks.size()},
              {"num_attention_heads", attention.heads},
              {"num_key_value_heads", attention.kv_heads},
              {"head_size", attention.head_size},
              {"intermediate_size", mlp_width(first)},
              {"max_position_embeddings", architecture.context},
              // By way of its shortest text, or 1e-5 would become 9.99999974e-6.
              {"norm_epsilon", Json::parse(fmt::format("{:e}", architecture.final_norm.epsilon))},
              {"use_parallel_embedding", false},
              {"embedding_sharding_dim", 0}};
  family.add_settings(model, architecture, config);
  return config;
}

Json config_from_trtllm(const ModelTensors& checkpoint, bool has_head) {
  const Fields trt = checkpoint.fields();
  const std::string type = model_type_of(trt);
  const Index hidden = trt.count("hidden_size");
  const Index heads = trt.count("num_attention_heads");
  const Index kv_heads = trt.count("num_key_value_heads", heads);
  const Index head_size = trt.count("head_size", hidden / heads);
  const Index width = trt.count("intermediate_size", 4 * hidden);
  const Index blocks = trt.count("num_hidden_layers");
  const Index context = trt.count("max_position_embeddings", 2048);
  const double epsilon = trt.number("norm_epsilon", 1e-5);
  const double base = trt.number("rotary_base", kDefaultBase);
  Json config{
      {"model_type", type},
      {"architectures",
       Json::array(
           {std::ranges::find(kTrtFamilies, type, &TrtllmFamily::model_type)->architecture})},
      {"torch_dtype", trt.text("dtype")},
      {"vocab_size", trt.count("vocab_size")},
      {"tie_word_embeddings", !has_head}};
  if (type == "gpt2") {
    // TensorRT-LLM's gelu is the approximation by tanh.
    const std::string activation = trt.text("hidden_act", "gelu");
    config.update({{"n_embd", hidden},
                   {"n_head", heads},
                   {"n_inner", width},
                   {"n_layer", blocks},
                   {"n_positions", context},
                   {"layer_norm_epsilon", epsilon},
                   {"activation_function", activation == "gelu" ? "gelu_new" : activation}});
  } else if (type == "chatglm") {
    config.update({{"hidden_size", hidden},
                   {"num_attention_heads", heads},
                   {"multi_query_attention", true},
                   {"multi_query_group_num", kv_heads},
                   {"kv_channels", head_size},
                   {"ffn_hidden_size", width},
                   {"num_layers", blocks},
                   {"seq_length", context},
                   {"layernorm_epsilon", epsilon},
                   {"padded_vocab_size", trt.count("vocab_size")},
                   {"rope_ratio", base / kDefaultBase},
                   {"add_qkv_bias", trt.flag("add_qkv_bias", true)},
                   {"add_bias_linear", trt.flag("add_bias_linear", false)}});
  } else {
    const std::string activation = trt.text("hidden_act", "silu");
    config.update({{"hidden_size", hidden},
                   {"num_attention_heads", heads},
                   {"num_key_value_heads", kv_heads},
                   {"head_dim", head_size},
                   {"intermediate_size", width},
                   {"num_hidden_layers", blocks},
                   {"max_position_embeddings", context},
                   {"rms_norm_eps", epsilon},
                   {"rope_theta", base},
                   {"hidden_act", activation == "swiglu" ? "silu" : activation}});
    if (trt.has("rotary_scaling")) config["rope_scaling"] = checkpoint.config.at("rotary_scaling");
  }
  if (type == "llama")
    config.update({{"attention_bias", trt.flag("attn_bias", false)},
                   {"mlp_bias", trt.flag("mlp_bias", false)}});
  if (type == "mistral") config["sliding_window"] = nullptr;
  if (type == "mixtral") {
    config.update(
        {{"num_local_experts", experts_in(trt)},
         {"num_experts_per_tok", trt.object("moe").count("top_k", trt.integer("moe_top_k", 2))}});
  }
  return config;
}

}  // namespace shardpress
