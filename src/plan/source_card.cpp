#include "plan/source_card.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/yaml.h"

namespace shardpress {
namespace {

bool is_rule(const std::string& line) {
  return line.starts_with("---") && line.find_first_not_of(" \t\r", 3) == line.npos;
}

}  // namespace

SourceCard read_source_card(const Path& folder, const SideFiles& files, Log& log) {
  if (std::ranges::count(files.carried, kCardName) == 0) return {};
  const Path path = folder / kCardName;
  const std::string whole = read_json_text(path, "save it again as UTF-8, or move it away");
  std::istringstream lines(whole);
  std::string line;
  if (!std::getline(lines >> std::ws, line) || !is_rule(line)) return {.text = whole};
  // With an empty line for the rule, errors have the file's numbers.
  std::string top = "\n";
  while (std::getline(lines, line) && !is_rule(line)) top += line + "\n";
  if (!is_rule(line)) return {.text = whole};
  try {
    const Json metadata = parse_yaml(top, kCardName, "");
    if (!metadata.is_object() && !metadata.is_null()) return {.text = whole};
    return {metadata.is_null() ? "{}" : metadata.dump(),
            lines.eof() ? "" : whole.substr(lines.tellg())};
  } catch (const InputError& error) {
    log.warn("the source's " + split_message(error.what()).cause +
             "; the output's card has that metadata only as text");
    return {.text = whole};
  }
}

}  // namespace shardpress
