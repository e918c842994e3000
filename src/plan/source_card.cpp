#include "plan/source_card.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/strings.h"
#include "base/yaml.h"

namespace shardpress {
namespace {

bool is_rule(const std::string& line) {
  return line.starts_with("---") && line.find_first_not_of(" \t\r", 3) == line.npos;
}

// An entry keeps its lines, since YAML's readers differ on words such as `no`, unless those lines
// would mean something else among other entries.
std::string entry_of(const std::string& lines, const Json& entry) {
  try {
    if (!lines.starts_with(' ') && !lines.starts_with('{') && parse_yaml(lines, "", "") == entry)
      return lines;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
  }
  return Json(entry.begin().key()).dump() + ": " + entry.front().dump() + "\n";
}

std::optional<SourceCard> read_metadata(const std::vector<std::string>& lines) {
  std::vector<std::pair<std::string, Index>> starts;
  const Json all =
      parse_yaml(join(lines, ""), kCardName, "", [&](const JsonPath& path, Index line) {
        if (path.size() == 1) starts.emplace_back(path.front(), line - 1);
      });
  if (!all.is_object() && !all.is_null()) return std::nullopt;
  SourceCard card;
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const auto& [key, begin] = starts[i];
    if (!all.contains(key)) continue;
    const auto end = i + 1 < starts.size() ? lines.begin() + starts[i + 1].second : lines.end();
    card.metadata.emplace_back(key,
                               entry_of(join({lines.begin() + begin, end}, ""), {{key, all[key]}}));
  }
  for (const Json& tag : all.contains("tags") ? all["tags"] : Json())
    card.tags.push_back(tag.is_string() ? tag.get<std::string>() : tag.dump());
  return card;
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
  std::vector<std::string> top{"\n"};
  while (std::getline(lines, line) && !is_rule(line)) top.push_back(line + "\n");
  if (!is_rule(line)) return {.text = whole};
  try {
    std::optional<SourceCard> card = read_metadata(top);
    if (!card) return {.text = whole};
    if (!lines.eof()) card->text = whole.substr(lines.tellg());
    return std::move(*card);
  } catch (const InputError& error) {
    log.warn("the source's " + split_message(error.what()).cause +
             "; the output's card has that metadata only as text");
    return {.text = whole};
  }
}

}  // namespace shardpress
