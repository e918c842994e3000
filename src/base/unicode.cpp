#include "base/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <new>

namespace shardpress {
namespace {

bool is_ascii(char byte) { return (byte & 0x80) == 0; }

const utf8proc_uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

utf8proc_category_t category_of(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

bool is_space(char32_t code) {
  if ((U'\t' <= code && code <= U'\r') || code == U'\x85') return true;
  const auto category = category_of(code);
  return UTF8PROC_CATEGORY_ZS <= category && category <= UTF8PROC_CATEGORY_ZP;
}

void append_normal_form(std::string_view text, NormalForm form, std::string& result) {
  const int options = UTF8PROC_STABLE | (form.composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (form.compatibility ? UTF8PROC_COMPAT : 0);
  utf8proc_uint8_t* bytes = nullptr;
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the options are bit flags.
  const auto flags = static_cast<utf8proc_option_t>(options);
  const auto size = utf8proc_map(bytes_of(text), std::ssize(text), &bytes, flags);
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(bytes, std::free);
  if (size < 0) throw std::bad_alloc();
  result.append(reinterpret_cast<const char*>(bytes), size);
}

}  // namespace

std::optional<Index> first_invalid_utf8(std::string_view text) {
  for (Index at = 0; at < std::ssize(text);) {
    utf8proc_int32_t code = 0;
    const Index size = is_ascii(text[at])
                           ? 1
                           : utf8proc_iterate(bytes_of(text) + at, std::ssize(text) - at, &code);
    if (size < 0) return at;
    at += size;
  }
  return std::nullopt;
}

Character first_character(std::string_view text) {
  if (is_ascii(text[0])) return {static_cast<char32_t>(text[0]), text.substr(0, 1)};
  utf8proc_int32_t code = 0;
  const auto size = utf8proc_iterate(bytes_of(text), std::ssize(text), &code);
  return {static_cast<char32_t>(code), text.substr(0, size)};
}

Character last_character(std::string_view text) {
  std::size_t start = text.size() - 1;
  while (continues_character(text[start])) --start;
  return first_character(text.substr(start));
}

std::string to_utf8(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + size};
}

bool is_word_character(char32_t code) {
  // The two joiners, and the circled and squared letters, which are alphabetic symbols.
  constexpr std::array kOthers{Range{0x200C, 0x200E}, Range{0x24B6, 0x24EA},
                               Range{0x1F130, 0x1F14A}, Range{0x1F150, 0x1F16A},
                               Range{0x1F170, 0x1F18A}};
  const auto category = category_of(code);
  return (UTF8PROC_CATEGORY_LU <= category && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC ||
         std::ranges::any_of(kOthers, [&](Range range) { return range.contains(code); });
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty()) {
    const Character first = first_character(text);
    if (!is_space(first.code)) break;
    text.remove_prefix(first.bytes.size());
  }
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty()) {
    const Character last = last_character(text);
    if (!is_space(last.code)) break;
    text.remove_suffix(last.bytes.size());
  }
  return text;
}

std::string to_normal_form(std::string_view text, NormalForm form) {
  // ASCII is in every normal form and combines with nothing before it. So only runs of other
  // characters need work, each together with the one character that it follows.
  std::string result;
  result.reserve(text.size());
  for (auto at = text.begin(); at != text.end();) {
    auto run = std::find_if_not(at, text.end(), is_ascii);
    const auto end = std::find_if(run, text.end(), is_ascii);
    if (run != at) --run;
    result.append(at, run);
    append_normal_form({run, end}, form, result);
    at = end;
  }
  return result;
}

std::string to_lower_case(std::string_view text) {
  constexpr char32_t kDottedCapitalI = 0x130;
  std::string result;
  while (!text.empty()) {
    const Character first = first_character(text);
    result += first.code == kDottedCapitalI
                  ? "i\u0307"
                  : to_utf8(utf8proc_tolower(static_cast<utf8proc_int32_t>(first.code)));
    text.remove_prefix(first.bytes.size());
  }
  return result;
}

}  // namespace shardpress
