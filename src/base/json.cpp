#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_scan.h"

namespace shardpress {
namespace {

std::string without_library_tag(std::string_view message) {
  constexpr std::size_t kLongest = 240;
  return std::string(message.substr(message.find("] ") + 2, kLongest));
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
  } catch (const Json::exception& error) {
    throw InputError(where, "is not valid JSON: " + without_library_tag(error.what()), remedy);
  }
}

std::string read_json_text(const Path& path, const std::string& remedy, limits::JsonSize most) {
  const InputFile file(path);
  if (file.size() > most.bytes) refuse_excess(path, "the file", most.bytes, "bytes", remedy);
  std::string text(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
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
