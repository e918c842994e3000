#include "base/json.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/decoded_file.h"
#include "base/error.h"
#include "base/json_scan.h"

namespace shardpress {
namespace {

// `byte` counts from 1, and is the last that the parser read.
std::string describe_fault(std::string_view text, std::size_t byte) {
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) return "it is empty";
  if (byte > text.size()) return "it ends too early";
  const std::string_view before = text.substr(0, byte - 1);
  const char found = text[before.size()];
  const bool is_other_quote = found == '\'' || text.substr(before.size()).starts_with("\u201C");
  return fmt::format("the fault is on line {}, at or before column {}{}",
                     std::ranges::count(before, '\n') + 1, before.size() - before.rfind('\n'),
                     is_other_quote ? ", since strings need straight double quotes" : "");
}

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

Json parse_json(std::string_view text, const std::string& where, const std::string& remedy,
                limits::JsonSize most) {
  refuse_placeholder(text, where);
  scan_json(text, most, {where, "the JSON", remedy});
  try {
    return Json::parse(text, nullptr, true, true);
  } catch (const Json::parse_error& error) {
    throw InputError(where, "is not valid JSON: " + describe_fault(text, error.byte), remedy);
  } catch (const Json::out_of_range&) {
    throw InputError(where, "is not valid JSON: it holds a number that is too large", remedy);
  }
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
