#include "text/tokenizer.h"

#include "text/stages.h"

namespace shardpress {

Tokenizer::Tokenizer(TokenizerFile&& file)
    : model_(file.root().at("model"), std::move(file.vocabulary), file.merges),
      normalizers_(read_normalizers(file.root().find("normalizer")), file.path),
      pre_tokenizers_(read_pre_tokenizers(file.root().find("pre_tokenizer")), file.path) {
  if (const auto list = file.root().find("added_tokens")) read_added_tokens(*list);
  read_post_processor(file.root().find("post_processor"));
}

void Tokenizer::read_added_tokens(const Setting& list) {
  const std::vector<Setting> items = list.items();
  Index bytes = 0;
  for (const Setting& item : items) bytes += std::ssize(item.at("content").text());
  if (bytes > limits::kAddedTokenBytes) {
    refuse_tokenizer(list.file(), "the text of added_tokens", limits::kAddedTokenBytes, "bytes");
  }
  // The library disregards the ids written here: it numbers new tokens on from the model's.
  Vocabulary new_tokens;
  for (const Setting& item : items) {
    const std::string content = item.at("content").text();
    if (content.empty()) continue;
    const std::optional<TokenId> known = model_.find(content);
    const auto next_id = static_cast<TokenId>(model_.size() + std::ssize(new_tokens));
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

void Tokenizer::read_post_processor(const std::optional<Setting>& setting) {
  bool has_template = false;
  for (const Setting& processor : members_of(setting, "processors")) {
    const std::string type = processor.at("type").text();
    // As a post-processor, ByteLevel changes only offsets.
    if (type == "ByteLevel") continue;
    if (type != "TemplateProcessing") processor.unsupported("the type " + type);
    if (std::exchange(has_template, true)) processor.unsupported("a second template");
    read_template(processor);
  }
}

void Tokenizer::read_template(const Setting& processor) {
  Index texts = 0;
  for (const Setting& item : processor.at("single").items()) {
    if (item.find("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = item.at("SpecialToken").at("id").text();
    for (const Setting& id : processor.at("special_tokens").at(name.c_str()).at("ids").items()) {
      (texts == 0 ? start_tokens_ : end_tokens_).push_back(id.id());
    }
  }
  if (texts != 1) processor.unsupported("a template that repeats or omits the text");
}

Sample Tokenizer::encode(std::string_view text) const {
  Sample ids;
  const PieceSink merge = [&](Piece word) { model_.encode(word.text, ids); };
  const PieceSink cut_into_words = [&](Piece piece) { pre_tokenizers_.run(piece, merge); };
  const PieceSink find_normalized_tokens = [&](Piece piece) {
    normalized_tokens_.split(piece, ids, cut_into_words);
  };
  verbatim_tokens_.split({text, true}, ids,
                         [&](Piece piece) { normalizers_.run(piece, find_normalized_tokens); });
  return ids;
}

}  // namespace shardpress
