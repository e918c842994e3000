// A tokenizer of ranked tokens. Sections: a text to encode, and tekken.json; or, if that is empty,
// also tiktoken.model and tokenizer_config.json.

#include "base/unicode.h"
#include "data/tokenizer/tokenizer.h"
#include "fuzz/fuzz.h"

namespace shardpress {

void fuzz(std::string_view input) {
  const std::vector<std::string> sections = sections_of(input, 4);
  if (sections[1].empty()) {
    put_file("tiktoken.model", sections[2]);
    put_file("tokenizer_config.json", sections[3]);
  } else {
    put_file("tekken.json", sections[1]);
  }
  const std::optional<Tokenizer> tokenizer = Tokenizer::of_model(input_folder());
  require(tokenizer.has_value(), "its files are found");
  const std::string& text = sections[0];
  const Sample ids =
      tokenizer->encode(text.substr(0, first_invalid_utf8(text).value_or(std::ssize(text))));
  require(std::ranges::all_of(ids, [](TokenId id) { return id >= 0; }), "no id is negative");
}

}  // namespace shardpress
