// A tokenizer. Sections: tokenizer.json, and a text to encode.

#include "text/tokenizer.h"

#include "fuzz/fuzz.h"
#include "text/unicode.h"

namespace shardpress {

void fuzz(std::string_view input) {
  const std::vector<std::string> sections = sections_of(input, 2);
  const Tokenizer tokenizer(put_file("tokenizer.json", sections[0]));
  const std::string& text = sections[1];
  const Sample ids =
      tokenizer.encode(text.substr(0, first_invalid_utf8(text).value_or(std::ssize(text))));
  require(std::ranges::all_of(ids, [](TokenId id) { return id >= 0; }), "no id is negative");
}

}  // namespace shardpress
