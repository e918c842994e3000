// A rank file holds neither its split pattern nor its special tokens. Those are in the code of
// the tokenizer class, so each class that is known has its rules here.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/remedies.h"
#include "data/tokenizer/rank_file.h"
#include "data/tokenizer/rank_tokenizer.h"
#include "data/tokenizer/split_patterns.h"
#include "data/tokenizer/tokenizer_config.h"

namespace shardpress {
namespace {

/// Two character classes: the letters that may begin a word, and those that may end it.
struct LetterClasses {
  const char* upper;
  const char* lower;
};

constexpr LetterClasses kKimiLetters{R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])",
                                     R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])"};
// PCRE2 lacks `&&`, so these give the same classes by what they leave out.
constexpr LetterClasses kKimiLettersForPcre{R"([^\p{Ll}\p{Han}\p{N}\p{P}\p{S}\p{Z}\p{C}])",
                                            R"([^\p{Lu}\p{Lt}\p{Han}\p{N}\p{P}\p{S}\p{Z}\p{C}])"};

// The alternatives of Kimi's split pattern, as its code lists them.
std::vector<std::string> kimi_words(LetterClasses letters) {
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const char* contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  return {R"([\p{Han}]+)",
          lead + letters.upper + "*" + letters.lower + "+" + contraction,
          lead + letters.upper + "+" + letters.lower + "*" + contraction,
          R"(\p{N}{1,3})",
          R"( ?[^\s\p{L}\p{N}]+[\r\n]*)",
          R"(\s*[\r\n]+)",
          R"(\s+(?!\S))",
          R"(\s+)"};
}

bool has_file(const Path& file) {
  std::error_code ignored;
  return std::filesystem::exists(file, ignored);
}

RankTokenizer read_ranks(const Path& file, const TokenizerConfig& config,
                         std::string_view pattern) {
  const TokenizerSetting settings = config.settings();
  if (settings.flag("split_special_tokens", false))
    settings.at("split_special_tokens").unsupported("true");
  return {.file = file,
          .added_tokens = config.added_tokens(),
          .split = split_as_tiktoken(pattern, settings),
          .model = read_rank_file(file),
          .pattern = std::string(pattern)};
}

// A rank file that is cut at the end of a line shows no other damage.
void check_added_tokens_follow(const RankTokenizer& tokenizer) {
  const Index count = tokenizer.model.size();
  for (const auto& [text, token] : tokenizer.added_tokens) {
    if (token.id == count) return;
  }
  throw InputError(tokenizer.file,
                   fmt::format("has {0} tokens, but tokenizer_config.json adds none with the id "
                               "{0}, so one of the two is cut short or is another model's",
                               count),
                   kCopyModelAgain);
}

// Whether Python code has the alternatives of Kimi's pattern in order, each as a string.
bool holds_kimi_words(const Path& code) {
  if (InputFile(code).size() > limits::kSettings.bytes) return false;
  const std::string text = read_file(code);
  std::size_t position = 0;
  return std::ranges::all_of(kimi_words(kKimiLetters), [&](const std::string& alternative) {
    position = text.find('"' + alternative + '"', position);
    return position != std::string::npos;
  });
}

// Others use the name TikTokenTokenizer too, and a model may have changed its copy of the code.
bool names_kimi(const Path& file, const TokenizerConfig& config) {
  const std::string name = config.class_name();
  for (const std::string module : {"tokenization_kimi", "tokenization_moonshot"}) {
    const Path code = file.parent_path() / (module + ".py");
    if ((name == module + ".TikTokenTokenizer" || name == "TikTokenTokenizer") && has_file(code))
      return holds_kimi_words(code);
  }
  return name == "tokenization_kimi.TikTokenTokenizer";
}

RankTokenizer read_kimi(const Path& file, const TokenizerConfig& config) {
  constexpr TokenId kReserved = 256;
  RankTokenizer kimi = read_ranks(file, config, kimi_pattern(true));
  check_added_tokens_follow(kimi);
  kimi.normalizers = {cut_long_text};
  std::set<TokenId> named;
  for (const auto& [text, token] : kimi.added_tokens) named.insert(token.id);
  const auto first = static_cast<TokenId>(kimi.model.size());
  for (TokenId id = first; id < first + kReserved; ++id) {
    if (!named.contains(id)) kimi.special_tokens[fmt::format("<|reserved_token_{}|>", id)] = {id};
  }
  return kimi;
}

bool names_glm4(const Path& /*file*/, const TokenizerConfig& config) {
  return config.class_name().ends_with("ChatGLM4Tokenizer");
}

RankTokenizer read_glm4(const Path& file, const TokenizerConfig& config) {
  RankTokenizer glm = read_ranks(file, config, kLlama3Words);
  check_added_tokens_follow(glm);
  for (const char* text : {"[gMASK]", "<sop>"}) {
    const auto found = glm.added_tokens.find(text);
    if (found == glm.added_tokens.end())
      config.settings().damaged(fmt::format("lacks the start token {}", text));
    glm.start_tokens.push_back(found->second.id);
  }
  return glm;
}

// Llama has no class of its own, and models with other rules call themselves Llama. So Meta's
// files are known by their checksums.
bool names_no_own_class(const TokenizerConfig& config) {
  const std::string name = config.class_name();
  return name.empty() || name == "TokenizersBackend" || name.starts_with("PreTrainedTokenizer") ||
         name.starts_with("LlamaTokenizer");
}

bool names_llama3(const Path& file, const TokenizerConfig& config) {
  return names_no_own_class(config) &&
         matches(file, {2'183'982, "22e6ee98364f2a1fe7339703bb9e9d7b"});
}

bool names_llama4(const Path& file, const TokenizerConfig& config) {
  return names_no_own_class(config) &&
         matches(file, {3'622'230, "fd1ec8f19c117ba2d2fc82dae9636e64"});
}

RankTokenizer read_llama(const Path& file, const TokenizerConfig& config, const char* pattern) {
  RankTokenizer llama = read_ranks(file, config, pattern);
  llama.normalizers = {cut_long_text};
  // <|begin_of_text|> is the first special token.
  llama.start_tokens = {static_cast<TokenId>(llama.model.size())};
  return llama;
}

RankTokenizer read_llama3(const Path& file, const TokenizerConfig& config) {
  return read_llama(file, config, kLlama3Words);
}

RankTokenizer read_llama4(const Path& file, const TokenizerConfig& config) {
  return read_llama(file, config, kLlama4Words);
}

struct TiktokenClass {
  const char* file;
  bool (*is_named)(const Path& file, const TokenizerConfig& config);
  RankTokenizer (*read)(const Path& file, const TokenizerConfig& config);
};

constexpr std::array kTiktokenClasses{
    TiktokenClass{"tiktoken.model", names_kimi, read_kimi},
    TiktokenClass{"tokenizer.model", names_glm4, read_glm4},
    TiktokenClass{"tokenizer.model", names_llama3, read_llama3},
    TiktokenClass{"tokenizer.model", names_llama4, read_llama4},
};

}  // namespace

std::string kimi_pattern(bool for_pcre) {
  return fmt::to_string(fmt::join(kimi_words(for_pcre ? kKimiLettersForPcre : kKimiLetters), "|"));
}

std::optional<RankTokenizer> read_tiktoken(const Path& folder) {
  for (const TiktokenClass& known : kTiktokenClasses) {
    const Path file = folder / known.file;
    if (!has_file(file)) continue;
    const TokenizerConfig config(folder);
    if (known.is_named(file, config)) return known.read(file, config);
  }
  return std::nullopt;
}

void refuse_unknown_ranks(const Path& folder) {
  std::set<Path> files;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const Path name = entry.path().filename();
    if (name == "tiktoken.model" || name.extension() == ".tiktoken" ||
        (name == "tokenizer.model" && is_rank_file(entry.path()))) {
      files.insert(entry.path());
    }
  }
  if (files.empty()) return;
  const std::string name = TokenizerConfig(folder).class_name();
  throw InputError(
      *files.begin(),
      "holds tiktoken's ranks but not their split pattern, and " +
          (name.empty() ? "no tokenizer_config.json names the tokenizer class"
                        : "none is known for this file with this model's class " + brief(name)),
      "if it is Kimi's, GLM-4's or Llama's, copy all of the tokenizer's files again; or add the "
      "model's tokenizer.json; or make token ids with shardpress-ids --trust-remote-code");
}

}  // namespace shardpress
