#include "data/tokenizer/gguf_rules.h"

#include "base/unicode.h"
#include "data/tokenizer/split_patterns.h"

namespace shardpress {

std::span<const PreTokenizerRule> pre_tokenizer_rules() {
  static const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  static const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  static const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  static const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  static const std::vector<PreTokenizerRule> rules{
      {{"gpt-2", "olmo", "granite-docling"}, {kGpt2Words}},
      {{"smollm", "refact", "starcoder"}, {R"(\p{N})", kGpt2Words}},
      {{"llama-bpe", "llama3", "llama-v3", "falcon3"}, {kLlama3Words}, true},
      {{"dbrx", "smaug-bpe", "glm4"}, {kLlama3Words}},
      {{"qwen2", "deepseek-r1-qwen"}, {kQwenWords}},
      {{"qwen35"},
       {"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + lead +
        R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces}},
      {{"tekken"},
       {lead + upper + "*" + lower + "+|" + lead + upper + "+" + lower +
        R"(*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces},
       true},
      {{"deepseek-v3"},
       {R"(\p{N}{1,3})", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+",
        R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)"
        R"(| ?[\p{P}\p{S}]+[\r\n]*)" +
            spaces}},
      {{"kimi-k2"}, {kimi_pattern(true)}},
      {{"gpt-4o", "llama4"}, {kLlama4Words}},
  };
  return rules;
}

std::vector<MergeRule> merges_by_rank(const std::vector<std::string>& tokens,
                                      const Vocabulary& vocabulary) {
  // Longer tokens come only from damaged files, and would take quadratic time.
  constexpr std::size_t kLongestToken = 1024;
  std::vector<MergeRule> merges;
  for (const std::string_view token : tokens) {
    for (std::size_t split = 1; split < token.size() && token.size() <= kLongestToken; ++split) {
      if (!continues_character(token[split]) && vocabulary.contains(token.substr(0, split)) &&
          vocabulary.contains(token.substr(split)))
        merges.push_back({std::string(token), split});
    }
  }
  return merges;
}

}  // namespace shardpress
