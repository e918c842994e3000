// From the vocabulary in a GGUF file to a tokenizer.

#include <nlohmann/json.hpp>
#include <numeric>

#include "data/tokenizer/gguf_rules.h"
#include "data/tokenizer/gguf_vocabulary.h"
#include "io/gguf_file.h"
#include "io/tensor_file.h"

namespace shardpress {

namespace {

constexpr const char* kGiveTokenIds =
    "turn the data into token ids with shardpress-ids and the original model";

// Returns whether llama.cpp adds a start token where the file does not say.
bool describe_byte_level(const Fields& keys, TokenizerFile& file) {
  const std::string name = keys.text("pre", "");
  const auto rule = std::ranges::find_if(pre_tokenizer_rules(), [&](const PreTokenizerRule& each) {
    return std::ranges::count(each.names, name) > 0;
  });
  if (rule == pre_tokenizer_rules().end())
    throw keys.error("pre", "is '" + name + "', whose rules are not known", kGiveTokenIds);
  Json stages = Json::array();
  for (const std::string& pattern : rule->patterns)
    stages.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}});
  stages.push_back({{"type", "ByteLevel"}, {"use_regex", false}, {"add_prefix_space", false}});
  *file.tree = {{"model", {{"type", "BPE"}, {"ignore_merges", rule->takes_whole_words}}},
                {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", stages}}}};
  for (std::string pair : keys.texts("merges")) {
    const std::size_t space = pair.find(' ', 1);
    if (space == std::string::npos) throw keys.error("merges", "is damaged", kGetFileAgain);
    file.merges.push_back({pair.erase(space, 1), space});
  }
  return rule->takes_whole_words;
}

void describe_pieces(const Fields& keys, const std::vector<std::string>& tokens,
                     const std::vector<double>& kinds, TokenizerFile& file) {
  Json stages = Json::array();
  if (keys.flag("add_space_prefix", true))
    stages.push_back({{"type", "Prepend"}, {"prepend", kWordMark}});
  stages.push_back({{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", kWordMark}});
  *file.tree = {{"model", {{"type", "BPE"}, {"byte_fallback", true}}},
                {"normalizer", {{"type", "Sequence"}, {"normalizers", stages}}}};
  std::vector<double> scores = keys.numbers("scores");
  scores.resize(tokens.size());
  std::vector<std::size_t> order(tokens.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t id) { return scores[id]; });
  std::vector<std::string> ranked;
  for (const std::size_t id : order) {
    if (kinds[id] == static_cast<int>(TokenKind::kNormal)) ranked.push_back(tokens[id]);
  }
  file.merges = merges_by_rank(ranked, file.vocabulary);
}

}  // namespace

TokenizerFile read_gguf_tokenizer(const Path& path) {
  constexpr std::string_view kPrefix = "tokenizer.ggml.";
  Json all = Json::object();
  read_gguf_header(InputFile(path), all, true);
  Json own = Json::object();
  for (const auto& each : all.items()) {
    if (each.key().starts_with(kPrefix))
      own[each.key().substr(kPrefix.size())] = std::move(each.value());
  }
  const Fields keys(own, path, std::string(kPrefix));
  const std::string model = keys.text("model", "none");
  if (model != "gpt2" && model != "llama")
    throw keys.error("model", "is '" + model + "', which cannot be run", kGiveTokenIds);

  TokenizerFile file;
  file.path = path;
  file.tree = std::make_shared<Json>();
  const std::vector<std::string> tokens = keys.texts("tokens");
  std::vector<double> kinds = keys.numbers("token_type");
  kinds.resize(tokens.size(), static_cast<int>(TokenKind::kNormal));
  Json added = Json::array();
  for (TokenId id = 0; id < std::ssize(tokens); ++id) {
    file.vocabulary.emplace(tokens[id], id);
    if (kinds[id] >= static_cast<int>(TokenKind::kUnknown) &&
        kinds[id] <= static_cast<int>(TokenKind::kUserDefined))
      added.push_back({{"content", tokens[id]}, {"normalized", false}});
  }
  bool adds_start = true;
  if (model == "gpt2") {
    adds_start = describe_byte_level(keys, file);
  } else {
    describe_pieces(keys, tokens, kinds, file);
  }
  Json& tree = *file.tree;
  tree["added_tokens"] = std::move(added);
  Json& ends = tree["post_processor"] = {{"type", "TemplateProcessing"}};
  const auto add_end = [&](const std::string& role, bool by_default) {
    if (!keys.flag("add_" + role + "_token", by_default)) return;
    ends["single"].push_back({{"SpecialToken", {{"id", role}}}});
    ends["special_tokens"][role]["ids"].push_back(
        static_cast<std::uint64_t>(keys.integer(role + "_token_id")));
  };
  add_end("bos", adds_start);
  ends["single"].push_back({{"Sequence", Json::object()}});
  add_end("eos", false);
  return file;
}

}  // namespace shardpress
