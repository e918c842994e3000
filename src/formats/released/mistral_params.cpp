// From Mistral's params.json to config.json. Defaults are those of vLLM, which serves the format.

#include <array>
#include <set>

#include "base/strings.h"
#include "formats/compressed_tensors/quantization_config.h"
#include "formats/released/mistral.h"

namespace shardpress {
namespace {

constexpr const char* kUseOtherCopy = "use the model's Hugging Face copy, which has config.json";
constexpr const char* kOriginalContext = "original_max_position_embeddings";

// Sparse attention, shared caches, layers without RoPE, audio and adapters.
constexpr std::array kUntranslatable{"dsa",        "nope", "kv_sharing", "ragged_attention",
                                     "multimodal", "lora", "mtp",        "lerope"};
constexpr std::array kLatentSizes{"kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim",
                                  "v_head_dim"};
constexpr auto kKnownParams = std::to_array<std::string_view>({"dim",
                                                               "hidden_dim",
                                                               "n_layers",
                                                               "n_heads",
                                                               "n_kv_heads",
                                                               "head_dim",
                                                               "norm_eps",
                                                               "vocab_size",
                                                               "rope_theta",
                                                               "tied_embeddings",
                                                               "activation",
                                                               "max_seq_len",
                                                               "max_position_embeddings",
                                                               "sliding_window",
                                                               "_sliding_window",
                                                               "yarn",
                                                               "llama_4_scaling",
                                                               "moe",
                                                               "q_lora_rank",
                                                               "kv_lora_rank",
                                                               "qk_rope_head_dim",
                                                               "qk_nope_head_dim",
                                                               "v_head_dim",
                                                               "vision_encoder",
                                                               "quantization",
                                                               "quantization_config",
                                                               "model_type",
                                                               "dtype"});

[[noreturn]] void refuse_param(const Fields& params, const std::string& key,
                               const std::string& problem) {
  throw params.error(key, problem + ", which cannot be read in Mistral's own format",
                     kUseOtherCopy);
}

void check_params(const Fields& params, const Path& file, std::vector<std::string>& notes) {
  for (const char* key : kUntranslatable) {
    if (params.has_content(key)) refuse_param(params, key, "is set");
  }
  if (const std::string type = params.text("model_type", "transformer"); type != "transformer")
    refuse_param(params, "model_type", "is '" + type + "'");
  if (!params.has("rope_theta")) {
    throw params.error("rope_theta",
                       "is missing, and Mistral's library and vLLM assume different ones",
                       "add it, from the config.json of the model's Hugging Face copy");
  }
  std::vector<std::string> unknown = params.keys();
  std::erase_if(unknown, [&](const std::string& key) {
    return !params.has(key) || std::ranges::count(kKnownParams, key) > 0;
  });
  if (unknown.empty()) return;
  notes.push_back(file.string() +
                  " has keys that are not known, and are left out: " + join(unknown, ", "));
}

Json translate_rope(const Fields& params) {
  Json rope{{"rope_type", "default"}, {"rope_theta", params.positive("rope_theta")}};
  if (params.has_content("yarn")) {
    const Fields yarn = params.object("yarn");
    rope.update({{"rope_type", "yarn"},
                 {"factor", yarn.positive("factor")},
                 {kOriginalContext, yarn.count(kOriginalContext)},
                 {"beta_fast", yarn.positive("beta", 32)},
                 {"beta_slow", yarn.positive("alpha", 1)}});
    if (!yarn.flag("apply_scale", true)) {
      rope["attention_factor"] = 1.0;
    } else if (params.has("qk_nope_head_dim")) {
      // MLA scales whole scores, and not only their rotated part.
      rope.update({{"mscale", 1.0}, {"mscale_all_dim", 1.0}});
    }
  }
  if (params.has_content("llama_4_scaling")) {
    const Fields scaling = params.object("llama_4_scaling");
    const Index context = scaling.count(kOriginalContext);
    if (rope.value(kOriginalContext, context) != context)
      refuse_param(scaling, kOriginalContext, "differs from that of 'yarn'");
    rope.update({{"llama_4_scaling_beta", scaling.number("beta")}, {kOriginalContext, context}});
  }
  return rope;
}

// A list of windows repeats over the layers, and null in it is full attention.
void add_windows(const Json& json, const Fields& params, Json& config) {
  constexpr const char* kKey = "sliding_window";
  const char* key = params.has(kKey) ? kKey : "_sliding_window";
  const Json windows = json.value(key, Json());
  config[kKey] = nullptr;
  if (!windows.is_array()) {
    if (params.has(key)) config[kKey] = params.count(key);
    return;
  }
  std::set<Json> sizes(windows.begin(), windows.end());
  sizes.erase(Json());
  if (sizes.size() != 1 || !sizes.begin()->is_number_unsigned())
    refuse_param(params, key, "is not a list of nulls and of one size");
  config[kKey] = *sizes.begin();
  for (Index i = 0; i < config.at("num_hidden_layers").get<Index>(); ++i) {
    config["layer_types"].push_back(windows[i % windows.size()].is_null() ? "full_attention"
                                                                          : "sliding_attention");
  }
}

void add_latent_mixture(const Fields& params, Json& config) {
  const Fields moe = params.object("moe");
  if (moe.count("route_every_n", 1) != 1) refuse_param(moe, "route_every_n", "is not 1");
  if (moe.flag("use_load_balancing_bias", false))
    refuse_param(moe, "use_load_balancing_bias", "is true");
  if (!params.has_content("llama_4_scaling")) refuse_param(params, "llama_4_scaling", "is missing");
  for (const char* key : kLatentSizes) config[key] = params.count(key);
  config.erase("head_dim");
  config.update({{"q_lora_rank", params.count("q_lora_rank")},
                 {"n_routed_experts", moe.count("num_experts")},
                 {"num_experts_per_tok", moe.count("num_experts_per_tok")},
                 {"n_shared_experts", moe.count("num_shared_experts")},
                 {"moe_intermediate_size", moe.count("expert_hidden_dim")},
                 {"first_k_dense_replace", moe.integer("first_k_dense_replace", 0)},
                 {"routed_scaling_factor", moe.positive("routed_scale", 1)},
                 {"n_group", moe.count("num_expert_groups", 1)},
                 {"topk_group", moe.count("num_expert_groups_per_tok", 1)},
                 {"norm_topk_prob", true}});
}

void add_mixtral(const Fields& params, Json& config) {
  const Fields moe = params.object("moe");
  if (moe.integer("num_shared_experts", 0) > 0)
    refuse_param(moe, "num_shared_experts", "is set without MLA");
  if (params.has_content("llama_4_scaling"))
    refuse_param(params, "llama_4_scaling", "is set for experts without MLA");
  config.update(
      {{"num_local_experts", moe.count("num_experts")},
       {"num_experts_per_tok", moe.count("num_experts_per_tok")},
       {"intermediate_size", moe.count("expert_hidden_dim", params.count("hidden_dim"))}});
}

// Returns what the name of the model's class starts with.
std::string add_family(const Fields& params, Json& config) {
  std::string family = params.has_content("llama_4_scaling") ? "Ministral3" : "Mistral";
  if (params.has("qk_nope_head_dim")) {
    add_latent_mixture(params, config);
    family = "Mistral4";
  } else if (params.has_content("moe")) {
    add_mixtral(params, config);
    family = "Mixtral";
  }
  if (!config.contains("layer_types")) return family;
  if (family != "Mistral") refuse_param(params, "sliding_window", "is a list in such a model");
  return "Ministral";
}

Json translate_language_model(const Json& json, const Fields& params) {
  const Index heads = params.count_up_to(limits::kHeads, "heads", "n_heads");
  const Index context =
      params.count("max_position_embeddings", params.count("max_seq_len", 128'000));
  Json config{{"hidden_size", params.count("dim")},
              {"intermediate_size", params.count("hidden_dim")},
              {"num_hidden_layers", params.count_up_to(limits::kBlocks, "blocks", "n_layers")},
              {"num_attention_heads", heads},
              {"num_key_value_heads", params.count("n_kv_heads", heads)},
              {"head_dim", params.count("head_dim", params.count("dim") / heads)},
              {"rms_norm_eps", params.positive("norm_eps")},
              {"vocab_size", params.count("vocab_size")},
              {"hidden_act", params.text("activation", "silu")},
              {"tie_word_embeddings", params.flag("tied_embeddings", false)},
              {"max_position_embeddings", context},
              {"rope_parameters", translate_rope(params)},
              {"bos_token_id", 1},
              {"eos_token_id", 2}};
  // Loaders before transformers 5 read the base only here.
  config["rope_theta"] = config["rope_parameters"]["rope_theta"];
  add_windows(json, params, config);
  const std::string family = add_family(params, config);
  config["model_type"] = lower_case(family);
  config["architectures"] = Json::array({family + "ForCausalLM"});
  return config;
}

Json with_vision(Json text, const Fields& vision) {
  if (vision.text("mm_projector_id", "") != "patch_merge")
    refuse_param(vision, "mm_projector_id", "is not 'patch_merge'");
  if (!vision.flag("add_pre_mm_projector_layer_norm", false))
    refuse_param(vision, "add_pre_mm_projector_layer_norm", "is not true");
  Json tower{{"model_type", "pixtral"},
             {"hidden_act", "silu"},
             {"rope_theta", vision.positive("rope_theta", 10'000)},
             {"head_dim", vision.count("hidden_size") / vision.count("num_attention_heads")}};
  for (const char* key : {"hidden_size", "intermediate_size", "num_hidden_layers",
                          "num_attention_heads", "num_channels", "image_size", "patch_size"}) {
    tower[key] = vision.count(key);
  }
  text.erase("architectures");
  return {{"model_type", "mistral3"},
          {"architectures", Json::array({"Mistral3ForConditionalGeneration"})},
          {"tie_word_embeddings", text.at("tie_word_embeddings")},
          {"text_config", text},
          {"vision_config", tower},
          {"image_token_index", vision.integer("image_token_id", 10)},
          {"spatial_merge_size", vision.count("spatial_merge_size")},
          {"multimodal_projector_bias", vision.flag("adapter_bias", true)},
          {"projector_hidden_act", "gelu"},
          {"vision_feature_layer", -1}};
}

Json translate_fp8(const Fields& settings) {
  if (const std::string codes = settings.text("qformat_weight"); codes != "fp8_e4m3")
    refuse_param(settings, "qformat_weight", "is '" + codes + "'");
  const std::string inputs = settings.text("qscheme_act", "TENSOR");
  if (inputs != "TENSOR" && inputs != "NO_SCALES" && inputs != "BLOCK")
    refuse_param(settings, "qscheme_act", "is '" + inputs + "'");
  Json description{{"quant_method", "fp8"},
                   {"activation_scheme", inputs == "TENSOR" ? "static" : "dynamic"}};
  if (settings.text("qscheme_weight", "") == "BLOCK") {
    description["weight_block_size"] = {settings.count("block_size_out"),
                                        settings.count("block_size_in")};
  }
  return description;
}

// The entries name modules as the language model alone has them in Hugging Face's form.
void allow_for_wrapper(Json& entries) {
  for (Json& entry : entries) {
    const std::string text = entry;
    if (text == "Linear") continue;
    const std::size_t start = text.starts_with("re:^") ? 4 : 3;
    entry = text.starts_with("re:") ? R"(re:(language_model\.)?()" + text.substr(start) + ")"
                                    : "language_model." + text;
  }
}

// Null if the model is dense.
Json translate_quantization(const Json& json, const Fields& params, const Path& file) {
  const std::string key =
      params.has_content("quantization") ? "quantization" : "quantization_config";
  if (!params.has_content(key)) return nullptr;
  const Fields settings = params.object(key);
  if (!settings.has("quant_method")) return translate_fp8(settings);
  std::string method = lower_case(settings.text("quant_method"));
  std::ranges::replace(method, '_', '-');
  if (method != "compressed-tensors") refuse_param(settings, "quant_method", "is '" + method + "'");
  Json description = json.at(key);
  description["quant_method"] = method;
  // It is checked here, so that errors name this file.
  static_cast<void>(QuantizationConfig(Fields(description, file, key + "."), file));
  if (!params.has_content("vision_encoder") || !settings.has("config_groups")) return description;
  if (settings.has("ignore")) allow_for_wrapper(description["ignore"]);
  for (Json& group : description["config_groups"]) {
    if (group.contains("weights") && !group["weights"].is_null() && group.contains("targets"))
      allow_for_wrapper(group["targets"]);
  }
  return description;
}

}  // namespace

Json translate_params(const Json& json, const Path& file, std::vector<std::string>& notes) {
  const Fields params(json, file);
  check_params(params, file, notes);
  Json config = translate_language_model(json, params);
  if (params.has_content("vision_encoder"))
    config = with_vision(std::move(config), params.object("vision_encoder"));
  if (Json description = translate_quantization(json, params, file); !description.is_null())
    config["quantization_config"] = std::move(description);
  return config;
}

}  // namespace shardpress
