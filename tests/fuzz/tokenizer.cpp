// A tokenizer. Sections: tokenizer.json, and a text to encode; or, if the first is empty, also
// vocab.json, merges.txt and tokenizer_config.json.

#include "data/tokenizer/tokenizer.h"

#include "base/unicode.h"
#include "fuzz/fuzz.h"

namespace shardpress {

void fuzz(std::string_view input) {
  const std::vector<std::string> sections = sections_of(input, 5);
  if (sections[0].empty()) {
    put_file("vocab.json", sections[2]);
    put_file("merges.txt", sections[3]);
    put_file("tokenizer_config.json", sections[4]);
  } else {
    put_file("tokenizer.json", sections[0]);
  }
  const std::optional<Tokenizer> tokenizer = Tokenizer::of_model(input_folder());
  require(tokenizer.has_value(), "its files are found");
  const std::string& text = sections[1];
  const Sample ids =
      tokenizer->encode(text.substr(0, first_invalid_utf8(text).value_or(std::ssize(text))));
  require(std::ranges::all_of(ids, [](TokenId id) { return id >= 0; }), "no id is negative");
}

}  // namespace shardpress
