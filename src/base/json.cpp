#include "base/json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/decoded_file.h"
#include "base/error.h"
#include "base/json_scan.h"

namespace shardpress {
namespace {

constexpr std::array<std::string_view, 3> kNonFinite{"NaN", "Infinity", "-Infinity"};

std::string marked(std::string_view word) { return fmt::format(R"("\u0000{}\u0000")", word); }

template <class Respell>
std::string respell_non_finite(std::string_view text, const Respell& respell) {
  std::string result;
  while (!text.empty()) {
    const auto* word =
        std::ranges::find_if(kNonFinite, [&](auto each) { return text.starts_with(each); });
    const std::string_view token = word == kNonFinite.end() ? first_json_token(text) : *word;
    result += word == kNonFinite.end() ? std::string(token) : respell(token);
    text.remove_prefix(token.size());
  }
  return result;
}

// The likeliest slip, from the text at the fault and the kind that the parser names.
std::string_view guess_slip(std::string_view rest, std::string_view kind) {
  const auto says = [&](std::string_view words) { return kind.find(words) != kind.npos; };
  if (rest.starts_with('\'') || rest.starts_with("\u201C"))
    return "strings need straight double quotes";
  if (says("after backslash")) return "a backslash in a string must be doubled";
  if (says("invalid literal")) {
    if ((rest.front() & 0x80) != 0)
      return "a character such as a non-breaking space stands outside a string";
    return rest.starts_with('.')
               ? "a number needs a digit before its point"
               : "keys and words need double quotes, and true, false and null small letters";
  }
  const bool wants_end = says("; expected '}'") || says("; expected ']'");
  return wants_end && !says("unexpected ']'") && !says("unexpected '}'")
             ? "a comma seems to be missing"
             : "";
}

std::string describe_fault(std::string_view text, const Json::parse_error& error) {
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) return "it is empty";
  // `error.byte` counts from 1, and is the last byte that the parser read.
  if (error.byte > text.size()) return "it ends too early";
  const std::string_view before = text.substr(0, error.byte - 1);
  const std::string_view slip = guess_slip(text.substr(before.size()), error.what());
  return fmt::format("the fault is on line {}, at or before column {}{}{}",
                     std::ranges::count(before, '\n') + 1, before.size() - before.rfind('\n'),
                     slip.empty() ? "" : ", since ", slip);
}

std::string dump(const Json& value, int indent) {
  std::string text = value.dump(indent, ' ', false, Json::error_handler_t::replace);
  for (const std::string_view word : kNonFinite) {
    const std::string mark = marked(word);
    for (auto at = text.find(mark); at != std::string::npos; at = text.find(mark, at))
      text.replace(at, mark.size(), word);
  }
  return text;
}

}  // namespace

Json parse_json(std::string_view text, const std::string& where, const std::string& remedy,
                limits::JsonSize most) {
  refuse_placeholder(text, where);
  check_json_limits(text, most, where, "the JSON", remedy);
  try {
    return Json::parse(text, nullptr, true, true);
  } catch (const Json::parse_error& error) {
    const std::string respelled = respell_non_finite(text, marked);
    if (respelled != text) return parse_json(respelled, where, remedy, most);
    throw InputError(where, "is not valid JSON: " + describe_fault(text, error), remedy);
  } catch (const Json::out_of_range&) {
    throw InputError(where, "is not valid JSON: it holds a number that is too large", remedy);
  }
}

std::string with_non_finite_as_null(std::string_view text) {
  return respell_non_finite(text, [](std::string_view) { return std::string("null"); });
}

std::string read_json_text(const Path& path, const std::string& remedy, limits::JsonSize most) {
  const InputFile file(path);
  const auto check = [&](Index bytes) {
    if (bytes > most.bytes) refuse_excess(path, "the file", most.bytes, "bytes", remedy);
  };
  check(file.size());
  std::string text;
  text.reserve(file.size());
  DecodedFile decoded(file);
  for (std::string block; !(block = decoded.next_block()).empty(); text += block)
    check(std::ssize(text) + std::ssize(block));
  return text;
}

Json read_json_object(const Path& path, const std::string& remedy, limits::JsonSize most) {
  Json value = parse_json(read_json_text(path, remedy, most), path, remedy, most);
  if (!value.is_object()) {
    throw InputError(path, "holds " + brief(value) + " where a JSON object belongs", remedy);
  }
  return value;
}

std::string pretty(const Json& value) { return dump(value, 2) + "\n"; }

std::string brief(const Json& value) {
  constexpr std::size_t kLongest = 80;
  const std::string text = dump(value, -1);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace shardpress
