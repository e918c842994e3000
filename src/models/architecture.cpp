#include "models/architecture.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/strings.h"
#include "models/family.h"

namespace shardpress {
namespace {

constexpr const char* kWithoutData = "compress it with a job that needs no data, such as --job fp8";

std::string classes_of(const Fields& config) { return join(config.texts("architectures"), ", "); }

std::optional<InputError> why_no_family(const Fields& config) {
  const std::string type = config.text("model_type", "");
  if (config.has("text_config") && !config.has("hidden_size")) {
    return config.error(
        "text_config", "nests the language model inside a '" + type + "', which cannot be run",
        fmt::format("{}, or save the language model as a checkpoint of its own", kWithoutData));
  }
  if (find_family(config) != nullptr) return std::nullopt;
  std::vector<std::string> known;
  for (const Family* each : families()) known.emplace_back(each->model_type);
  return config.error(
      "model_type", "is '" + type + "', which cannot be run",
      fmt::format("{}; calibration and eval need one of {}", kWithoutData, join(known, ", ")));
}

}  // namespace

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

const AttentionOp* Architecture::attention() const {
  const auto found = std::ranges::find_if(blocks, &BlockSpec::attention);
  return found == blocks.end() ? nullptr : found->attention();
}

std::vector<const LinearSpec*> Architecture::linears() const {
  std::vector<const LinearSpec*> all;
  for (const BlockSpec* block : blocks_and_experts()) {
    for (const Site& site : block->sites) {
      for (const LinearSpec& linear : site.linears) all.push_back(&linear);
    }
  }
  return all;
}

std::vector<TensorShape> Architecture::other_tensors() const {
  std::vector<TensorShape> all{{embedding, {vocabulary, hidden}}};
  if (head != embedding) all.push_back({head, {vocabulary, hidden}});
  if (position_embedding) all.push_back({*position_embedding, {context, hidden}});
  const auto add_norm = [&](const NormSpec* norm) {
    all.push_back({norm->module + ".weight", {norm->size}});
    if (norm->centered) all.push_back({norm->module + ".bias", {norm->size}});
  };
  add_norm(&final_norm);
  for (const BlockSpec& block : blocks) {
    std::ranges::for_each(block.norms(), add_norm);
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
  Architecture model = find_family(config)->describe(config, tensors);
  model.family = config.text("model_type");
  if (std::optional<InputError> reason = why_unusual_decoder(config)) model.cannot_run = reason;
  return model;
}

bool is_listed_by_names(const Fields& config) {
  return why_undescribed(config) || find_family(config)->listed_by_names;
}

void mark_unsupported(const Fields& config, const std::string& key, const std::string& problem,
                      Architecture& model) {
  model.cannot_run = config.error(key, problem + ", which the forward pass does not support",
                                  "this model can be neither evaluated nor calibrated here; "
                                  "compress it with a job that needs no data, such as --job fp8");
}

}  // namespace shardpress
