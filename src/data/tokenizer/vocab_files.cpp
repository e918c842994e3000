#include "data/tokenizer/vocab_files.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/samples/text_reader.h"

namespace shardpress {
namespace {

constexpr const char* kCopyAgain = "copy or download it again";
constexpr const char* kQwenWords = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                   R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

Json describe_stages(const TokenizerConfig& config, const Path& vocabulary) {
  const bool is_qwen = config.family().starts_with("qwen2") || config.family().starts_with("qwen3");
  if (!is_qwen && config.family() != "gpt2") config.refuse_family(vocabulary);
  Json stages = Json::array();
  if (is_qwen) {
    stages.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", kQwenWords}}}, {"behavior", "Isolated"}});
  }
  stages.push_back({{"type", "ByteLevel"},
                    {"use_regex", !is_qwen},
                    {"add_prefix_space", config.settings().flag("add_prefix_space", false)}});
  return {{"model", {{"type", "BPE"}}},
          {"normalizer", is_qwen ? Json{{"type", "NFC"}} : Json()},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", stages}}}};
}

std::vector<MergeRule> read_merges(const Path& path) {
  const InputFile file(path);
  refuse_placeholder(file.first_bytes(), path);
  std::vector<MergeRule> merges;
  for (TextReader reader(file); const auto line = reader.next_line();) {
    std::string pair(line->substr(0, line->find('\n')));
    if (pair.empty() || pair.starts_with("#version")) continue;
    const std::size_t space = pair.find(' ');
    if (space == std::string::npos || space != pair.rfind(' '))
      throw InputError(path, fmt::format("line {} is not two tokens", reader.line()), kCopyAgain);
    if (std::ssize(merges) == limits::kJsonKeys)
      refuse_tokenizer(path, "the file", limits::kJsonKeys, "merges");
    merges.push_back({pair.erase(space, 1), space});
  }
  return merges;
}

}  // namespace

TokenizerFile read_vocab_files(const Path& folder, const TokenizerConfig& config) {
  TokenizerFile file;
  file.path = folder / "vocab.json";
  file.tree = std::make_shared<Json>(describe_stages(config, file.path));
  const Json ids = read_json_object(file.path, kCopyAgain);
  for (const auto& entry : ids.items())
    file.vocabulary.emplace(entry.key(), TokenizerSetting(entry.value(), file.path, "an id").id());
  file.merges = read_merges(folder / "merges.txt");
  return file;
}

}  // namespace shardpress
