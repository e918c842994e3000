#include "data/tokenizer/tokenizer_config.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "data/samples/text_reader.h"
#include "data/tokenizer/split_patterns.h"

namespace shardpress {
namespace {

constexpr const char* kCopyAgain = "copy or download it again";

Json read_if_there(const Path& file) {
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) return Json::object();
  return read_json_object(file, kCopyAgain, limits::kSettings);
}

// Older files give a token as its text alone.
std::string content_of(const Json& token, const Path& file, const std::string& name) {
  const TokenizerSetting setting(token, file, name);
  return token.is_object() ? setting.at("content").text() : setting.text();
}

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

TokenizerConfig::TokenizerConfig(const Path& folder)
    : path_(folder / "tokenizer_config.json"),
      settings_(std::make_shared<Json>(read_if_there(folder / "special_tokens_map.json"))) {
  settings_->update(read_if_there(path_));
  family_ = settings().text("tokenizer_class", "");
  if (family_.empty()) {
    const Path config = folder / "config.json";
    family_ = TokenizerSetting(read_if_there(config), config, "").text("model_type", "");
  }
  family_ = lower_case(family_.substr(0, family_.find("Tokenizer")));

  const Path older = folder / "added_tokens.json";
  const Json ids = read_if_there(older);
  for (const auto& entry : ids.items())
    added_[entry.key()] = {TokenizerSetting(entry.value(), older, brief(entry.key())).id()};
  const Json decoder = settings_->value("added_tokens_decoder", Json::object());
  for (const auto& entry : decoder.items()) {
    const std::string& number = entry.key();
    const TokenizerSetting token(entry.value(), path_, "added_tokens_decoder." + brief(number));
    TokenId id = -1;
    std::from_chars(number.data(), number.data() + number.size(), id);
    if (id < 0) token.damaged("is not a token id");
    added_[token.at("content").text()] = {id, token.flag("single_word", false),
                                          token.flag("lstrip", false), token.flag("rstrip", false)};
  }
  Index bytes = 0;
  for (const auto& [text, token] : added_) bytes += std::ssize(text);
  for (const std::string& text : special_tokens()) bytes += std::ssize(text);
  if (bytes > limits::kAddedTokenBytes)
    refuse_tokenizer(path_, "the text of added tokens", limits::kAddedTokenBytes, "bytes");
}

std::string TokenizerConfig::class_name() const {
  Json named = settings_->value("auto_map", Json());
  if (named.is_object()) named = named.value("AutoTokenizer", Json());
  // The list names the slow class and the fast one, and either may be null.
  for (const Json& each : named) {
    if (!each.is_string()) continue;
    // Code in another repository is named "repository--module.Class".
    const auto name = each.get<std::string>();
    const std::size_t dashes = name.rfind("--");
    return dashes == std::string::npos ? name : name.substr(dashes + 2);
  }
  return settings().text("tokenizer_class", "");
}

std::string TokenizerConfig::token(const char* role, std::string otherwise) const {
  if (!settings_->contains(role)) return otherwise;
  return settings_->at(role).is_null() ? "" : content_of(settings_->at(role), path_, role);
}

std::vector<std::string> TokenizerConfig::special_tokens() const {
  std::vector<std::string> texts;
  for (const char* role :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"})
    texts.push_back(token(role, ""));
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& each : settings_->value(list, Json()))
      texts.push_back(content_of(each, path_, list));
  }
  std::erase(texts, "");
  return texts;
}

void TokenizerConfig::refuse_family(const Path& vocabulary) const {
  throw InputError(vocabulary,
                   "belongs to a tokenizer of the kind " + brief(family_) +
                       ", whose rules are not known without a tokenizer.json",
                   "add that file, or turn the data into token ids with shardpress-ids");
}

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
