#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/range.h"

namespace shardpress {

[[nodiscard]] constexpr bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

/// The offset of the first byte that begins no valid UTF-8 character.
[[nodiscard]] std::optional<Index> first_invalid_utf8(std::string_view text);

// Everything below requires valid UTF-8.

struct Character {
  char32_t code;
  std::string_view bytes;
};

/// The first character of a text that is not empty.
[[nodiscard]] Character first_character(std::string_view text);
/// The last character of a text that is not empty.
[[nodiscard]] Character last_character(std::string_view text);

[[nodiscard]] std::string to_utf8(char32_t code);

/// Whether Unicode's `\w` matches the character: a letter, a mark, a digit or a connector.
[[nodiscard]] bool is_word_character(char32_t code);

/// The text without the characters at its start that have Unicode's White_Space property.
[[nodiscard]] std::string_view without_leading_space(std::string_view text);
[[nodiscard]] std::string_view without_trailing_space(std::string_view text);

struct NormalForm {
  bool composed = false;
  bool compatibility = false;
};

[[nodiscard]] std::string to_normal_form(std::string_view text, NormalForm form);

/// Lowers the case of each character on its own, so a final sigma gets no special form.
[[nodiscard]] std::string to_lower_case(std::string_view text);

}  // namespace shardpress
