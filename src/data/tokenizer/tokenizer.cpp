#include "data/tokenizer/tokenizer.h"

#include "data/tokenizer/gguf_vocabulary.h"
#include "data/tokenizer/rank_file.h"
#include "io/gguf_file.h"

namespace shardpress {

std::optional<Tokenizer> Tokenizer::of_model(const Path& folder) {
  const auto has = [&](const char* name) {
    std::error_code ignored;
    return std::filesystem::exists(folder / name, ignored);
  };
  // The files' sizes stand in for their counts of tokens. The factors are measured, and rounded up.
  const auto size_of = [&](const char* name) { return InputFile(folder / name).size(); };
  std::optional<Tokenizer> tokenizer;
  if (is_gguf(folder)) {
    tokenizer = Tokenizer(read_gguf_tokenizer(folder));
    tokenizer->memory_bytes_ = Index{750} * tokenizer->model_size();
  } else if (has("tokenizer.json")) {
    tokenizer.emplace(folder / "tokenizer.json").memory_bytes_ = 7 * size_of("tokenizer.json");
  } else if (std::optional<RankTokenizer> parts = read_tiktoken(folder)) {
    const Index bytes = InputFile(parts->file).size();
    tokenizer = Tokenizer(std::move(*parts));
    tokenizer->memory_bytes_ = 7 * bytes;
  } else if (has("tokenizer.model") && !is_rank_file(folder / "tokenizer.model")) {
    tokenizer = Tokenizer(folder / "tokenizer.model", TokenizerConfig(folder));
    tokenizer->memory_bytes_ = 20 * size_of("tokenizer.model");
  } else if (has("tekken.json")) {
    tokenizer = Tokenizer(read_tekken(folder / "tekken.json"));
    // Its JSON tree takes most of this, and the file's size depends on its indentation.
    tokenizer->memory_bytes_ = Index{750} * tokenizer->model_size();
  } else if (has("vocab.json") || has("merges.txt")) {
    const TokenizerConfig config(folder);
    constexpr const char* kEnd = "<|endoftext|>";
    tokenizer = Tokenizer(read_vocab_files(folder, config));
    tokenizer->apply(config, {kEnd, kEnd, kEnd, false});
    tokenizer->memory_bytes_ = 20 * size_of("vocab.json");
  } else {
    refuse_unknown_ranks(folder);
  }
  return tokenizer;
}

Tokenizer::Tokenizer(RankTokenizer&& parts)
    : model_(std::move(parts.model)),
      normalizers_(std::move(parts.normalizers), parts.file),
      pre_tokenizers_({std::move(parts.split)}, parts.file),
      start_tokens_(std::move(parts.start_tokens)) {
  for (const auto& [text, token] : parts.added_tokens) verbatim_tokens_.add(text, token);
  for (const auto& [text, token] : parts.special_tokens) normalized_tokens_.add(text, token);
}

Tokenizer::Tokenizer(const Path& file, const TokenizerConfig& config)
    : model_(SentencePiece(file)), normalizers_({}, file), pre_tokenizers_({}, file) {
  const std::string& family = config.family();
  if (family == "chatglm") {
    // Its own code numbers [MASK], [gMASK], [sMASK] and sop on from the model's pieces.
    start_tokens_ = {model_size() + 1, model_size() + 3};
    return;
  }
  const bool is_ernie = family.starts_with("ernie4_5");
  if (!is_ernie && family != "llama" && family != "mistral" && family != "mixtral")
    config.refuse_family(file);
  spaces_start_ = config.settings().flag("add_prefix_space", true);
  spaces_rest_ = spaces_start_ && (is_ernie || config.settings().flag("legacy", false));
  apply(config, {"<s>", "</s>", "<unk>", true});
}

std::optional<TokenId> Tokenizer::find(std::string_view token) const {
  return std::visit([&](const auto& model) { return model.find(token); }, model_);
}

TokenId Tokenizer::model_size() const {
  return std::visit([](const auto& model) { return static_cast<TokenId>(model.size()); }, model_);
}

void Tokenizer::apply(const TokenizerConfig& config, const Defaults& defaults) {
  std::map<std::string, AddedToken> tokens = config.added_tokens();
  const std::string start = config.token("bos_token", defaults.start);
  const std::string end = config.token("eos_token", defaults.end);
  std::vector<std::string> special = config.special_tokens();
  special.insert(special.end(), {start, end, config.token("unk_token", defaults.unknown)});
  for (const std::string& text : special) {
    if (const std::optional<TokenId> id = find(text)) tokens.try_emplace(text, AddedToken{*id});
  }
  for (const auto& [text, token] : tokens) verbatim_tokens_.add(text, token);

  const auto wanted = [&](const char* key, bool otherwise, const std::string& text) -> Sample {
    if (!config.settings().flag(key, otherwise) || text.empty()) return {};
    if (!tokens.contains(text))
      config.settings().damaged("adds the token " + text + ", which the vocabulary lacks");
    return {tokens.at(text).id};
  };
  start_tokens_ = wanted("add_bos_token", defaults.adds_start, start);
  end_tokens_ = wanted("add_eos_token", false, end);
}

Tokenizer::Tokenizer(TokenizerFile&& file)
    : model_(std::in_place_type<Bpe>, file.root().at("model"), std::move(file.vocabulary),
             file.merges),
      normalizers_(read_normalizers(file.root().find("normalizer")), file.path),
      pre_tokenizers_(read_pre_tokenizers(file.root().find("pre_tokenizer")), file.path) {
  if (const auto list = file.root().find("added_tokens")) read_added_tokens(*list);
  read_post_processor(file.root().find("post_processor"));
}

void Tokenizer::read_added_tokens(const TokenizerSetting& list) {
  const std::vector<TokenizerSetting> items = list.items();
  Index bytes = 0;
  for (const TokenizerSetting& item : items) bytes += std::ssize(item.at("content").text());
  if (bytes > limits::kAddedTokenBytes) {
    refuse_tokenizer(list.file(), "the text of added_tokens", limits::kAddedTokenBytes, "bytes");
  }
  // The library disregards the ids written here: it numbers new tokens on from the model's.
  Vocabulary new_tokens;
  for (const TokenizerSetting& item : items) {
    const std::string content = item.at("content").text();
    if (content.empty()) continue;
    const std::optional<TokenId> known = find(content);
    const auto next_id = static_cast<TokenId>(model_size() + std::ssize(new_tokens));
    const AddedToken token{
        .id = known ? *known : new_tokens.try_emplace(content, next_id).first->second,
        .single_word = item.flag("single_word", false),
        .strips_left = item.flag("lstrip", false),
        .strips_right = item.flag("rstrip", false)};
    if (item.flag("normalized", !item.flag("special", false))) {
      normalizers_.run({content},
                       [&](Piece normalized) { normalized_tokens_.add(normalized.text, token); });
    } else {
      verbatim_tokens_.add(content, token);
    }
  }
}

void Tokenizer::read_post_processor(const std::optional<TokenizerSetting>& setting) {
  bool has_template = false;
  for (const TokenizerSetting& processor : members_of(setting, "processors")) {
    const std::string type = processor.at("type").text();
    // As a post-processor, ByteLevel changes only offsets.
    if (type == "ByteLevel") continue;
    if (type != "TemplateProcessing") processor.unsupported("the type " + type);
    if (std::exchange(has_template, true)) processor.unsupported("a second template");
    read_template(processor);
  }
}

void Tokenizer::read_template(const TokenizerSetting& processor) {
  Index texts = 0;
  for (const TokenizerSetting& item : processor.at("single").items()) {
    if (item.find("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = item.at("SpecialToken").at("id").text();
    for (const TokenizerSetting& id :
         processor.at("special_tokens").at(name.c_str()).at("ids").items()) {
      (texts == 0 ? start_tokens_ : end_tokens_).push_back(id.id());
    }
  }
  if (texts != 1) processor.unsupported("a template that repeats or omits the text");
}

Sample Tokenizer::encode(std::string_view text) const {
  Sample ids;
  const PieceSink merge = [&](Piece word) {
    if (const Bpe* bpe = std::get_if<Bpe>(&model_)) return bpe->encode(word.text, ids);
    if (const RankBpe* bpe = std::get_if<RankBpe>(&model_)) return bpe->encode(word.text, ids);
    std::get<SentencePiece>(model_).encode(word.text, word.is_first ? spaces_start_ : spaces_rest_,
                                           ids);
  };
  const PieceSink cut_into_words = [&](Piece piece) { pre_tokenizers_.run(piece, merge); };
  const PieceSink find_normalized_tokens = [&](Piece piece) {
    normalized_tokens_.split(piece, ids, cut_into_words);
  };
  verbatim_tokens_.split({text, true}, ids,
                         [&](Piece piece) { normalizers_.run(piece, find_normalized_tokens); });
  return ids;
}

}  // namespace shardpress
