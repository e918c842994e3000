#pragma once

#include <string>

namespace shardpress {

/// A tokenizer.json of three letters, in which "b c" merges before "a b". `settings` and
/// `model_settings` are further members of the file and of its model, each followed by a comma.
inline std::string letters_tokenizer(const std::string& settings = "",
                                     const std::string& model_settings = "") {
  return "{" + settings + R"("model": {)" + model_settings + R"(
    "vocab": {"<s>": 0, "a": 1, "b": 2, "c": 3, "ab": 4, "bc": 5, "aa": 6, "abc": 7, "\n": 8,
              "<unk>": 9, "_": 10, "_a": 11, "<0xC3>": 12, "<0xA9>": 13},
    "merges": ["b c", ["a", "b"], "a a", "_ a"]}})";
}

/// Settings that put the start token <s> before every text.
constexpr const char* kStartToken = R"(
  "added_tokens": [{"id": 0, "content": "<s>", "special": true}],
  "post_processor": {"type": "TemplateProcessing",
                     "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
                     "special_tokens": {"<s>": {"ids": [0]}}},)";

}  // namespace shardpress
