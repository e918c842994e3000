#include "data/tokenizer/gguf_vocabulary.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/regex.h"
#include "base/remedies.h"
#include "base/strings.h"
#include "data/tokenizer/gguf_rules.h"
#include "data/tokenizer/rank_file.h"
#include "data/tokenizer/split_patterns.h"
#include "data/tokenizer/tokenizer.h"
#include "io/gguf_file.h"

namespace shardpress {

namespace {

constexpr float kLeastScore = -1e9F;

[[noreturn]] void refuse_for_llama_cpp(const Path& file, const std::string& what) {
  throw InputError(file, "has " + what + ", so llama.cpp would turn text into other tokens",
                   "write another format for this model");
}

std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

std::vector<TokenizerSetting> stages_of(const TokenizerFile& file) {
  std::vector<TokenizerSetting> stages = members_of(file.root().find("normalizer"), "normalizers");
  std::ranges::copy(members_of(file.root().find("pre_tokenizer"), "pretokenizers"),
                    std::back_inserter(stages));
  return stages;
}

// llama.cpp never normalizes. Nearly all text is in NFC already.
std::vector<std::string> byte_level_patterns(const TokenizerFile& file) {
  std::vector<std::string> patterns;
  for (const TokenizerSetting& stage : stages_of(file)) {
    const std::string type = stage.at("type").text();
    if (type == "ByteLevel" && !stage.flag("add_prefix_space", true)) {
      if (stage.flag("use_regex", true)) patterns.emplace_back(kGpt2Words);
    } else if (type == "Digits" && stage.flag("individual_digits", false)) {
      patterns.emplace_back(R"(\p{N})");
    } else if (type == "Split" && stage.at("behavior").text() ==
                                      (stage.flag("invert", false) ? "Removed" : "Isolated")) {
      const std::string pattern = stage.at("pattern").text("Regex", "");
      patterns.push_back(replace_all(replace_all(pattern, "\r", R"(\r)"), "\n", R"(\n)"));
    } else if (type != "NFC") {
      refuse_for_llama_cpp(file.path, "a " + type + " stage that llama.cpp lacks");
    }
  }
  return patterns;
}

// For a tokenizer that marks spaces as SentencePiece does, whether it puts one before the text.
bool adds_space_prefix(const TokenizerFile& file) {
  bool adds = false;
  bool has_marked = false;
  for (const TokenizerSetting& stage : stages_of(file)) {
    const std::string type = stage.at("type").text();
    const bool is_about_spaces =
        (type == "Replace" || type == "Split") && stage.at("pattern").text("String", "") == " ";
    if (type == "Prepend" && stage.at("prepend").text() == kWordMark) {
      adds = true;
    } else if (type == "Replace" && is_about_spaces && stage.at("content").text() == kWordMark) {
      has_marked = true;
    } else if (type == "Metaspace" && !stage.flag("split", true)) {
      adds = stage.text("prepend_scheme", "always") != "never";
      has_marked = true;
    } else if (!(type == "Split" && is_about_spaces && has_marked)) {  // That finds no space.
      refuse_for_llama_cpp(file.path, "a " + type + " stage that llama.cpp lacks");
    }
  }
  if (!has_marked) refuse_for_llama_cpp(file.path, "neither bytes nor marks for spaces");
  return adds;
}

class GgufVocabulary {
 public:
  GgufVocabulary(const Path& folder, Index size)
      : folder_(folder),
        tokens_(size),
        kinds_(size, TokenKind::kUnused),
        scores_(size, kLeastScore) {
    const auto has = [&](const char* name) { return std::filesystem::exists(folder / name); };
    if (has("tokenizer.json")) {
      read_file(TokenizerFile(folder / "tokenizer.json"));
      add_configured_tokens(true);
    } else if (const std::optional<RankTokenizer> ranks = read_tiktoken(folder)) {
      read_ranks(*ranks);
    } else if (has("tokenizer.model") && !is_rank_file(folder / "tokenizer.model")) {
      read_pieces(folder / "tokenizer.model");
    } else if (has("vocab.json")) {
      read_file(read_vocab_files(folder, TokenizerConfig(folder)));
      add_configured_tokens();
    } else {
      throw InputError(folder / "tokenizer.json", "is missing, and a GGUF file holds the tokenizer",
                       "copy it from the model's release for transformers");
    }
  }

  [[nodiscard]] Json keys(const Fields& config) && {
    for (std::size_t id = 0; id < tokens_.size(); ++id) {
      if (tokens_[id].empty()) tokens_[id] = fmt::format("[PAD{}]", id);
    }
    Json all = make_gguf_roles(folder_, config, tokens_);
    keys_["tokens"] = tokens_;
    keys_["token_type"] = kinds_;
    if (is_marked_) keys_["scores"] = scores_;
    keys_["model"] = is_marked_ ? "llama" : "gpt2";
    const TokenizerConfig configured(folder_);
    const Tokenizer tokenizer = Tokenizer::of_model(folder_).value();
    for (const auto& [role, ids] :
         {std::pair{"bos", tokenizer.start_tokens()}, {"eos", tokenizer.end_tokens()}}) {
      if (ids.size() > 1) refuse_for_llama_cpp(folder_, "several tokens at an end of each text");
      const std::string flag = fmt::format("add_{}_token", role);
      keys_[flag] = !ids.empty() || configured.settings().flag(flag.c_str(), false);
      if (!ids.empty()) keys_[fmt::format("{}_token_id", role)] = ids.front();
    }
    for (const auto& each : keys_.items())
      all["tokenizer.ggml." + each.key()] = std::move(each.value());
    return all;
  }

 private:
  void put(TokenId id, const std::string& text, const Path& file) {
    if (id >= std::ssize(tokens_)) {
      throw InputError(
          file, fmt::format("has the token {}, and the embedding only {} rows", id, tokens_.size()),
          "use the tokenizer that belongs to these weights");
    }
    tokens_[id] = text;
    const bool is_byte =
        is_marked_ && text.size() == 6 && text.starts_with("<0x") && text.ends_with('>');
    kinds_[id] = is_byte                         ? TokenKind::kByte
                 : is_marked_ && text == "<unk>" ? TokenKind::kUnknown
                                                 : TokenKind::kNormal;
  }

  // A text model may list its wrapper's tokens for images, which its embedding lacks.
  void add(TokenId id, const std::string& text, bool is_special) {
    static const Regex looks_special("^<(\\|.*\\||\uFF5C.*\uFF5C|unused\\d+|pad|mask)>$",
                                     "a token");
    if (id >= std::ssize(tokens_) || kinds_[id] == TokenKind::kUnknown ||
        kinds_[id] == TokenKind::kByte)
      return;
    const bool is_control = is_special || looks_special.find(text);
    tokens_[id] = is_marked_ && !is_control ? replace_all(text, kWordMark, " ") : text;
    kinds_[id] = is_control ? TokenKind::kControl : TokenKind::kUserDefined;
  }

  void add_configured_tokens(bool only_new = false) {
    const TokenizerConfig config(folder_);
    const std::vector<std::string> special = config.special_tokens();
    for (const auto& [text, token] : config.added_tokens()) {
      if (only_new && token.id < std::ssize(tokens_) && !tokens_[token.id].empty()) continue;
      add(token.id, text, std::ranges::count(special, text) > 0);
    }
  }

  void name_rules(const Path& file, std::vector<std::string> patterns, bool takes_whole_words) {
    std::ranges::replace(patterns, kimi_pattern(false), kimi_pattern(true));
    const PreTokenizerRule* best = nullptr;
    for (const PreTokenizerRule& rule : pre_tokenizer_rules()) {
      if (rule.patterns == patterns &&
          (best == nullptr || rule.takes_whole_words == takes_whole_words))
        best = &rule;
    }
    if (best == nullptr)
      refuse_for_llama_cpp(file, "splitting rules with no known name, " + brief(Json(patterns)));
    const bool is_glm = patterns == std::vector<std::string>{kLlama3Words} &&
                        std::ranges::count(tokens_, "[gMASK]") > 0;
    keys_["pre"] = is_glm ? "glm4" : best->names.front();
  }

  void list_merges(const std::vector<MergeRule>& merges) {
    Json& list = keys_["merges"] = Json::array();
    for (const auto& [joined, split] : merges)
      list.push_back(joined.substr(0, split) + ' ' + joined.substr(split));
  }

  void read_file(const TokenizerFile& file) {
    const TokenizerSetting model = file.root().at("model");
    is_marked_ = model.flag("byte_fallback", false) && file.vocabulary.contains("<0x00>");
    for (const auto& [text, id] : file.vocabulary) put(id, text, file.path);
    if (const std::optional<TokenizerSetting> added = file.root().find("added_tokens")) {
      // As in the library, new tokens are numbered on from the model's.
      auto next = static_cast<TokenId>(file.vocabulary.size());
      for (const TokenizerSetting& token : added->items()) {
        const std::string text = token.at("content").text();
        const auto known = file.vocabulary.find(text);
        add(known != file.vocabulary.end() ? known->second : next++, text,
            token.flag("special", false));
      }
    }
    if (!is_marked_) {
      list_merges(file.merges);
      return name_rules(file.path, byte_level_patterns(file), model.flag("ignore_merges", false));
    }
    keys_.update({{"pre", "default"}, {"add_space_prefix", adds_space_prefix(file)}});
    // llama.cpp merges by the score of the result.
    for (std::size_t rank = file.merges.size(); rank-- > 0;) {
      if (const auto made = file.vocabulary.find(file.merges[rank].joined);
          made != file.vocabulary.end())
        scores_[made->second] = -static_cast<float>(rank);
    }
  }

  void read_ranks(const RankTokenizer& ranks) {
    const std::array<std::string, 256> alphabet = byte_alphabet();
    Vocabulary spelled;
    for (const auto& [bytes, id] : ranks.model.vocabulary()) {
      std::string text;
      for (const unsigned char byte : bytes) text += alphabet[byte];
      put(id, text, ranks.file);
      spelled.emplace(text, id);
    }
    list_merges(merges_by_rank(tokens_, spelled));
    add_configured_tokens();
    for (const auto& [text, token] : ranks.special_tokens) add(token.id, text, true);
    name_rules(ranks.file, {ranks.pattern}, true);
  }

  void read_pieces(const Path& file) {
    const SentencePiece model(file);
    is_marked_ = true;
    if (!model.find("<0x00>")) refuse_for_llama_cpp(file, "no pieces for bytes");
    for (TokenId id = 0; id < model.size(); ++id) {
      put(id, model.piece(id), file);
      scores_[id] = model.score(id);
      if (model.is_control(id)) kinds_[id] = TokenKind::kControl;
    }
    add_configured_tokens();
    keys_["pre"] = "default";
    keys_["add_space_prefix"] = TokenizerConfig(folder_).settings().flag("add_prefix_space", true);
  }

  Path folder_;
  /// Whether spaces are marked as in SentencePiece, and not spelled as bytes.
  bool is_marked_ = false;
  std::vector<std::string> tokens_;
  std::vector<TokenKind> kinds_;
  std::vector<float> scores_;
  Json keys_ = Json::object();
};

}  // namespace

Json make_gguf_vocabulary(const Path& model, const Fields& config, Index size) {
  if (!is_gguf(model)) return GgufVocabulary(model, size).keys(config);
  Json keys = Json::object();
  read_gguf_header(InputFile(model), keys, true);
  const auto is_uniform = [](const Json& value) {
    return std::ranges::none_of(value, &Json::is_null) && !value.is_null();
  };
  std::erase_if(keys.get_ref<Json::object_t&>(), [&](const auto& each) {
    return !each.first.starts_with("tokenizer.") || !is_uniform(each.second);
  });
  return keys;
}

}  // namespace shardpress
