#include "formats/gguf/architectures.h"

#include <fmt/format.h>

#include <cmath>
#include <map>

#include "base/strings.h"
#include "models/family.h"

namespace shardpress {

namespace {

const std::vector<GgufArchitecture>& gguf_architectures() {
  constexpr const char* kAfterAttention = "post_attention_norm";
  static const std::vector<GgufArchitecture> all{
      {"llama", {"llama", "mistral", "mixtral"}, "Llama", true},
      {"qwen2", {"qwen2"}, "Qwen2"},
      {"qwen3", {"qwen3"}, "Qwen3"},
      {"qwen3moe", {"qwen3_moe"}, "Qwen3Moe"},
      {"gemma3", {"gemma3"}, "Gemma3", false, kAfterAttention},
      {"granite", {"granite"}, "Granite", true},
      {"granitemoe", {"granitemoe"}, "GraniteMoe", true},
      {"deepseek2", {"deepseek_v3", "kimi_k2", "glm4_moe_lite"}, "DeepseekV3"},
      {"glm4moe", {"glm4_moe"}, "Glm4Moe", false, kAfterAttention},
      {"gpt-oss", {"gpt_oss"}, "GptOss", false, kAfterAttention},
      {"qwen35", {"qwen3_5"}, "Qwen3_5", false, kAfterAttention},
      {"qwen35moe", {"qwen3_5_moe"}, "Qwen3_5Moe", false, kAfterAttention},
  };
  return all;
}

/// Settings by what they are called in messages.
using Arithmetic = std::map<std::string, std::vector<double>>;

template <class... Numbers>
std::vector<double> as_numbers(Numbers... numbers) {
  return {static_cast<double>(numbers)...};
}

void add_attention_settings(const AttentionOp& op, Index context, Arithmetic& found) {
  found["heads"] = as_numbers(op.heads, op.kv_heads, op.head_size, op.value_size);
  found["scale of attention"] = as_numbers(op.score_scale, op.soft_cap, op.temperature.has_value());
  found["sliding window"] = as_numbers(op.window < context ? op.window : 0, op.chunk);
  const Rope& rope = op.rope.value();
  std::vector<double>& numbers = found["RoPE"] = as_numbers(rope.amplitude, rope.interleaved);
  for (const std::vector<float>* each :
       {&rope.frequencies,
        rope.long_frequencies.empty() ? &rope.frequencies : &rope.long_frequencies})
    numbers.insert(numbers.end(), each->begin(), each->end());
}

Arithmetic arithmetic_of(const BlockSpec& block, Index context) {
  Arithmetic found;
  std::vector<double>& shapes = found["biases or layers"];
  std::vector<double>& activations = found["activation function"];
  const auto add_sites = [&](const BlockSpec& holder) {
    for (const Site& site : holder.sites) {
      for (const LinearSpec& linear : site.linears)
        std::ranges::copy(as_numbers(linear.rows, linear.columns, linear.has_bias),
                          std::back_inserter(shapes));
      if (const auto* op = std::get_if<AttentionOp>(&site.then))
        add_attention_settings(*op, context, found);
      if (const auto* op = std::get_if<ScanOp>(&site.then))
        activations.push_back(static_cast<int>(op->activation));
      if (const auto* op = std::get_if<ActivationOp>(&site.then)) {
        std::ranges::copy(as_numbers(op->function, op->clamping.limit, op->clamping.alpha),
                          std::back_inserter(activations));
      }
    }
  };
  add_sites(block);
  if (!block.mixture) return found;
  add_sites(block.experts().front());
  const RouterRule& rule = block.mixture->rule;
  found["routing"] = as_numbers(rule.top_k, rule.scoring, rule.groups, rule.kept_groups,
                                rule.normalizes, rule.scale);
  return found;
}

}  // namespace

const GgufArchitecture& gguf_architecture_of(const Fields& config) {
  const Family* family = find_family(config);
  std::vector<std::string> known;
  for (const GgufArchitecture& each : gguf_architectures()) {
    if (family != nullptr && std::ranges::count(each.model_types, family->model_type) > 0)
      return each;
    known.insert(known.end(), each.model_types.begin(), each.model_types.end());
  }
  const Fields text = text_config(config);
  throw text.error("model_type",
                   "is '" + text.text("model_type", "") + "', which cannot be written as GGUF",
                   "choose another format; GGUF takes " + join(known, ", "));
}

const GgufArchitecture& gguf_architecture_named(const Fields& keys) {
  constexpr const char* kKey = "general.architecture";
  std::vector<std::string> known;
  for (const GgufArchitecture& each : gguf_architectures()) {
    if (each.name == keys.text(kKey)) return each;
    known.emplace_back(each.name);
  }
  throw keys.error(kKey, "is '" + keys.text(kKey) + "', which cannot be read",
                   "give the model's original checkpoint, or a GGUF file of " + join(known, ", "));
}

std::string first_difference(const Architecture& source, const Architecture& served) {
  // Keys hold float32.
  const auto is_near = [](double one, double other) {
    return std::abs(one - other) <= 1e-5 * std::abs(one);
  };
  for (std::size_t i = 0; i < served.blocks.size(); ++i) {
    Arithmetic theirs = arithmetic_of(served.blocks[i], served.context);
    for (const auto& [what, numbers] : arithmetic_of(source.blocks.at(i), served.context)) {
      if (!std::ranges::equal(numbers, theirs[what], is_near))
        return fmt::format("the {} of block {}", what, i);
    }
  }
  return {};
}

}  // namespace shardpress
