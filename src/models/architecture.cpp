#include "models/architecture.h"

#include <fmt/core.h>

#include "base/strings.h"
#include "models/families.h"

namespace shardpress {
namespace {

struct Family {
  std::string_view model_type;
  Architecture (*describe)(const Fields&, const TensorNames&);
  bool listed_by_names = true;
};

constexpr std::array kFamilies{Family{"llama", describe_llama, false},
                               Family{"mistral", describe_mistral, false},
                               Family{"qwen2", describe_qwen2, false},
                               Family{"qwen3", describe_qwen3, false},
                               Family{"gpt2", describe_gpt2, false},
                               Family{"mixtral", describe_mixtral},
                               Family{"qwen3_moe", describe_qwen3_moe},
                               Family{"ernie4_5", describe_ernie},
                               Family{"ernie4_5_moe", describe_ernie_moe},
                               Family{"deepseek_v3", describe_deepseek},
                               Family{"glm", describe_glm},
                               Family{"glm4", describe_glm4},
                               Family{"chatglm", describe_chatglm}};

const Family* family_of(const Fields& config) {
  const auto* found =
      std::ranges::find(kFamilies, config.text("model_type", ""), &Family::model_type);
  return found == kFamilies.end() ? nullptr : found;
}

struct NamedActivation {
  std::string_view name;
  Activation function;
};
constexpr std::array<NamedActivation, 7> kActivations{{{"silu", Activation::kSilu},
                                                       {"swish", Activation::kSilu},
                                                       {"gelu_new", Activation::kGeluTanh},
                                                       {"gelu_fast", Activation::kGeluTanh},
                                                       {"gelu_pytorch_tanh", Activation::kGeluTanh},
                                                       {"gelu", Activation::kGelu},
                                                       {"relu", Activation::kRelu}}};

constexpr const char* kWithoutData = "compress it with a job that needs no data, such as --job fp8";

std::string classes_of(const Fields& config) { return join(config.texts("architectures"), ", "); }

std::optional<InputError> why_no_family(const Fields& config) {
  const std::string type = config.text("model_type", "");
  if (config.has("text_config") && !config.has("hidden_size")) {
    return config.error(
        "text_config", "nests the language model inside a '" + type + "', which cannot be run",
        fmt::format("{}, or save the language model as a checkpoint of its own", kWithoutData));
  }
  if (family_of(config) != nullptr) return std::nullopt;
  std::vector<std::string> known;
  known.reserve(kFamilies.size());
  for (const Family& each : kFamilies) known.emplace_back(each.model_type);
  return config.error(
      "model_type", "is '" + type + "', which cannot be run",
      fmt::format("{}; calibration and eval need one of {}", kWithoutData, join(known, ", ")));
}

}  // namespace

std::vector<Site> BlockSpec::sites(std::span<const Site> among) const {
  std::vector<Site> present(among.begin(), among.end());
  std::erase_if(present, [&](Site site) { return !has(site); });
  return present;
}

bool BlockSpec::has_fused_gate() const {
  return has(kMlpInput) && linears[kMlpInput].front().rows != linears[kMlpOutput].front().columns;
}

std::span<const BlockSpec> BlockSpec::experts() const {
  return mixture ? mixture->experts : std::span<const BlockSpec>();
}

std::vector<const BlockSpec*> Architecture::blocks_and_experts() const {
  std::vector<const BlockSpec*> all;
  for (const BlockSpec& block : blocks) {
    all.push_back(&block);
    for (const BlockSpec& expert : block.experts()) all.push_back(&expert);
  }
  return all;
}

const MixtureSpec* Architecture::mixture() const {
  for (const BlockSpec& block : blocks) {
    if (block.mixture) return &*block.mixture;
  }
  return nullptr;
}

std::vector<const LinearSpec*> Architecture::linears() const {
  std::vector<const LinearSpec*> all;
  for (const BlockSpec* block : blocks_and_experts()) {
    for (const auto& site : block->linears) {
      for (const LinearSpec& linear : site) all.push_back(&linear);
    }
  }
  return all;
}

std::vector<TensorShape> Architecture::other_tensors() const {
  std::vector<TensorShape> all{{embedding, {vocabulary, hidden}}};
  if (head != embedding) all.push_back({head, {vocabulary, hidden}});
  if (position_embedding) all.push_back({*position_embedding, {context, hidden}});
  const auto add_norm = [&](const std::optional<NormSpec>& norm) {
    if (norm) all.push_back({norm->module + ".weight", {norm->size}});
    if (norm && norm->centered) all.push_back({norm->module + ".bias", {norm->size}});
  };
  add_norm(final_norm);
  for (const BlockSpec& block : blocks) {
    std::ranges::for_each(block.norms_before, add_norm);
    std::ranges::for_each(block.norms_after, add_norm);
    add_norm(block.query_norm);
    add_norm(block.key_norm);
    if (!block.mixture) continue;
    all.push_back({block.mixture->router, {std::ssize(block.experts()), hidden}});
    if (block.mixture->bias) all.push_back(*block.mixture->bias);
  }
  for (const LinearSpec* linear : linears()) {
    if (linear->has_bias) all.push_back({linear->bias(), {linear->rows}});
  }
  return all;
}

bool predicts_tokens(const Fields& config) {
  const std::string classes = classes_of(config);
  // GPT-2's bare model has its head too, in the embedding.
  return classes.empty() || classes.find("LM") != classes.npos ||
         config.text("model_type", "") == "gpt2";
}

std::optional<InputError> why_undescribed(const Fields& config) {
  if (std::optional<InputError> reason = why_no_family(config)) return reason;
  if (predicts_tokens(config)) return std::nullopt;
  return config.error("architectures", "is " + classes_of(config) + ", which predicts no tokens",
                      "give a causal language model; this one can only be compressed, with or "
                      "without data, for transformers");
}

// transformers reads `is_causal` and `per_layer_config` in every family. Encoders that were made
// from decoders say so by the other key, or only by the name of their own class.
std::optional<InputError> why_unusual_decoder(const Fields& config) {
  const auto error = [&](const char* key, const std::string& problem) {
    return config.error(
        key, problem + ", unlike in the rest of the family",
        "this model can be neither evaluated, calibrated nor written for TensorRT-LLM here; " +
            std::string(kWithoutData));
  };
  const std::string both_ways = ", so tokens see later ones";
  if (!config.flag("is_causal", true)) return error("is_causal", "is false" + both_ways);
  if (config.flag("use_bidirectional_attention", false))
    return error("use_bidirectional_attention", "is true" + both_ways);
  const std::string classes = classes_of(config);
  for (const char* mark : {"Bidirectional", "BiModel", "BiFor", "MaskedLM"}) {
    if (classes.find(mark) != classes.npos)
      return error("architectures", fmt::format("is {}{}", classes, both_ways));
  }
  if (config.has_content("per_layer_config"))
    return error("per_layer_config", "gives layers settings of their own");
  return std::nullopt;
}

Architecture describe_architecture(const Fields& config, const TensorNames& tensors) {
  if (const std::optional<InputError> reason = why_no_family(config)) throw InputError(*reason);
  Architecture model = family_of(config)->describe(config, tensors);
  model.family = config.text("model_type");
  if (model.value_size == 0) model.value_size = model.head_size;
  if (std::optional<InputError> reason = why_unusual_decoder(config)) model.cannot_run = reason;
  return model;
}

bool is_listed_by_names(const Fields& config) {
  return why_undescribed(config) || family_of(config)->listed_by_names;
}

void describe_activation(const Fields& config, const std::string& key, const std::string& fallback,
                         Architecture& model) {
  const std::string name = config.text(key, fallback);
  const auto* found = std::ranges::find(kActivations, name, &NamedActivation::name);
  if (found == kActivations.end()) {
    mark_unsupported(config, key, "is '" + name + "'", model);
  } else {
    model.activation = found->function;
  }
}

void describe_embeddings(const std::string& embedding, bool tied, const TensorNames& tensors,
                         Architecture& model) {
  const std::string head = "lm_head.weight";
  model.head = tied && !tensors.contains(head) ? embedding : head;
  model.embedding = tied && !tensors.contains(embedding) ? model.head : embedding;
}

std::string key_or_alias(const Fields& config, const char* key, const char* alias) {
  return config.has(alias) ? alias : key;
}

Index count_blocks(const Fields& config, const std::string& key, const TensorNames& tensors) {
  const Index blocks = config.count_up_to(limits::kBlocks, "blocks", key);
  if (blocks > tensors.count) {
    throw config.error(
        key,
        fmt::format("is {}, but the weights hold {}", blocks, counted(tensors.count, "tensor")),
        kWrongConfig);
  }
  return blocks;
}

Index count_heads(const Fields& config, const std::string& key) {
  return config.count_up_to(limits::kHeads, "heads", key);
}

Index count_head_features(const Fields& config, const std::string& key, Index fallback) {
  return config.count_up_to(limits::kHeadSize, "features in a head", key, fallback);
}

void mark_unsupported(const Fields& config, const std::string& key, const std::string& problem,
                      Architecture& model) {
  model.cannot_run = config.error(key, problem + ", which the forward pass does not support",
                                  "this model can be neither evaluated nor calibrated here; "
                                  "compress it with a job that needs no data, such as --job fp8");
}

}  // namespace shardpress
