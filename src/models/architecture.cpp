#include "models/architecture.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/strings.h"
#include "models/family.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

constexpr const char* kWithoutData = "compress it with a job that needs no data, such as --job fp8";

std::string classes_of(const Fields& config) { return join(config.texts("architectures"), ", "); }

// Some configs repeat the language model's settings at their top.
bool is_wrapper(const Fields& config) {
  return !nesting_key(config).empty() &&
         (!config.has("hidden_size") || family_named(config.text("model_type", "")) == nullptr);
}

Fields decoder_config(const Fields& config) {
  return is_wrapper(config) ? text_config(config) : config;
}

std::optional<InputError> why_no_family(const Fields& config) {
  if (find_family(config) != nullptr) return std::nullopt;
  std::vector<std::string> known;
  for (const Family* each : families()) known.emplace_back(each->model_type);
  const Fields named = decoder_config(config).has("model_type") ? decoder_config(config) : config;
  return named.error(
      "model_type", "is '" + named.text("model_type", "") + "', which cannot be run",
      fmt::format("{}; calibration and eval need one of {}", kWithoutData, join(known, ", ")));
}

bool shares(const BlockSpec& block, ValueId value, Sharing sharing) {
  const AttentionOp* op = block.attention();
  if (op == nullptr) return false;
  if (value == kSelection) return op->indexer && op->indexer->sharing == sharing;
  return op->shared_kv() == value && op->kv_sharing == sharing;
}

}  // namespace

void Architecture::add_head_block(Index position) {
  const std::string module = module_of(head);
  BlockSpec& block = *blocks.insert(blocks.begin() + position, {module + "."});
  block.is_head = true;
  block.sites.push_back({.norm = has_final_norm ? std::optional(final_norm) : std::nullopt,
                         .linears = {{module, vocabulary, hidden}},
                         .then = StoreOp()});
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
  if (head != embedding && std::ranges::none_of(blocks, &BlockSpec::is_head))
    all.push_back({head, {vocabulary, hidden}});
  if (position_embedding) all.push_back({*position_embedding, {context, hidden}});
  const auto add_norm = [&](const NormSpec* norm) {
    all.push_back({norm->weight(), {norm->size}});
    if (norm->centered) all.push_back({norm->bias(), {norm->size}});
  };
  if (has_final_norm) add_norm(&final_norm);
  for (const BlockSpec& block : blocks) {
    const OpParts parts = block.parts();
    std::ranges::for_each(parts.norms, add_norm);
    if (block.mixture)
      all.push_back({block.mixture->router, {std::ssize(block.experts()), hidden}});
    all.insert(all.end(), parts.constants.begin(), parts.constants.end());
    all.insert(all.end(), parts.tables.begin(), parts.tables.end());
  }
  for (const LinearSpec* linear : linears()) {
    if (linear->has_bias) all.push_back({linear->bias(), {linear->rows}});
  }
  return all;
}

std::vector<TensorShape> Architecture::integer_tensors() const {
  std::vector<TensorShape> all;
  for (const BlockSpec& block : blocks)
    std::ranges::move(block.parts().integers, std::back_inserter(all));
  return all;
}

bool Architecture::can_start_at(Index block) const {
  return std::ranges::none_of(
      std::array{kSelection, kSharedKv, kSharedSlidingKv}, [&](ValueId value) {
        const auto first =
            std::find_if(blocks.begin() + block, blocks.end(), [&](const BlockSpec& each) {
              return shares(each, value, Sharing::kKeeps) || shares(each, value, Sharing::kTakes);
            });
        return first != blocks.end() && shares(*first, value, Sharing::kTakes);
      });
}

std::string nesting_key(const Fields& config) {
  for (const char* key : {"text_config", "llm_config", "language_config", "thinker_config"}) {
    if (config.has_content(key)) return key;
  }
  return {};
}

Fields text_config(const Fields& config) {
  const std::string key = nesting_key(config);
  return key.empty() ? config : text_config(config.object(key));
}

const Family* find_family(const Fields& config) {
  return family_named(decoder_config(config).text("model_type", config.text("model_type", "")));
}

bool predicts_tokens(const Fields& config) {
  const std::string classes = classes_of(config);
  const std::string type = config.text("model_type", "");
  const auto says = [&](const char* word) { return classes.find(word) != classes.npos; };
  // GPT-2's bare model has its head too, in the embedding.
  if (classes.empty() || type == "gpt2" || says("ConditionalGeneration") || says("ChatModel"))
    return true;
  // A wrapper with code of its own may be named for no task.
  if (!nesting_key(config).empty() && !says("For") && !says("Reward") &&
      !classes.ends_with("Model"))
    return predicts_tokens(text_config(config));
  // Some families have these letters in their own names.
  const bool is_named_so = says("VLM") || says("SmolLM");
  return is_named_so ? says("CausalLM") : says("LM");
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
  // With 'vision', only the tokens of an image do.
  constexpr const char* kBoth = "use_bidirectional_attention";
  if (config.is_text(kBoth) ? config.text(kBoth) != "vision" : config.flag(kBoth, false))
    return error(kBoth, "is " + (config.is_text(kBoth) ? config.text(kBoth) : "true") + both_ways);
  const std::string classes = classes_of(config);
  for (const char* mark : {"Bidirectional", "BiModel", "BiFor", "MaskedLM"}) {
    if (classes.find(mark) != classes.npos)
      return error("architectures", fmt::format("is {}{}", classes, both_ways));
  }
  const Family* family = find_family(config);
  if (config.has_content("per_layer_config") &&
      (family == nullptr || !family->reads_layer_settings))
    return error("per_layer_config", "gives layers settings of their own");
  return std::nullopt;
}

Architecture describe_architecture(const Fields& config, const TensorNames& tensors) {
  if (const std::optional<InputError> reason = why_no_family(config)) throw InputError(*reason);
  TensorNames own = tensors;
  if (is_wrapper(config)) own.wrapper = &config;
  Architecture model = find_family(config)->describe(decoder_config(config), own);
  model.family = config.text("model_type");
  for (const Fields& each : {config, decoder_config(config)}) {
    if (std::optional<InputError> reason = why_unusual_decoder(each)) model.cannot_run = reason;
  }
  return model;
}

bool is_listed_by_names(const Fields& config) {
  return why_undescribed(config) || is_wrapper(config) || find_family(config)->listed_by_names;
}

void mark_unsupported(const Fields& config, const std::string& key, const std::string& problem,
                      Architecture& model) {
  model.cannot_run = config.error(key, problem + ", which the forward pass does not support",
                                  "this model can be neither evaluated nor calibrated here; "
                                  "compress it with a job that needs no data, such as --job fp8");
}

}  // namespace shardpress
