#include "recipe/job_text.h"

#include <fmt/format.h>

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>

#include "base/error.h"
#include "base/json_scan.h"
#include "base/strings.h"
#include "base/yaml.h"

namespace shardpress {
namespace {

bool is_space(char byte) { return byte == ' ' || byte == '\t' || byte == '\n' || byte == '\r'; }

// Overwrites comments and trailing commas with spaces, so that all else keeps its line and column.
void blank_out_extras(std::string& text) {
  char* last = nullptr;
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view token = first_json_token(std::string_view(text).substr(at));
    // A comment that never ends is left for the parser to refuse.
    if (is_json_comment(token) && (!token.starts_with("/*") || token.ends_with("*/"))) {
      std::ranges::replace_if(std::span(text).subspan(at, token.size()), std::not_fn(is_space),
                              ' ');
    } else if (!is_space(text[at])) {
      if ((token == "}" || token == "]") && last != nullptr && *last == ',') *last = ' ';
      last = &text[at];
    }
    at += token.size();
  }
}

// Visits each member and list item of valid JSON, in order. The library gives no positions, so the
// line comes from how far it has read.
void visit_json(std::string_view text, const ValueVisitor& visit) {
  using Event = Json::parse_event_t;
  std::istringstream input(with_non_finite_as_null(text));
  const char* counted = input.view().data();
  Index line = 1;
  JsonPath path;
  std::vector<std::optional<Index>> next_items;  // Of each open list; nothing for an object.
  const Json unused = Json::parse(input, [&](int depth, Event event, const Json& parsed) {
    if (event == Event::object_end || event == Event::array_end) return false;
    next_items.resize(depth);
    if (event == Event::key || (depth > 0 && next_items.back())) {
      // The last byte that was read may be the line feed after a number.
      const char* last = input.view().data() + input.tellg() - 1;
      line += std::count(std::exchange(counted, last), last, '\n');
      path.resize(depth);
      auto& item = next_items.back();
      path.back() = item ? std::to_string((*item)++) : parsed.get<std::string>();
      visit(path, line);
    }
    if (event == Event::array_start) next_items.emplace_back(0);
    // False keeps a value out of the tree, but would also hide the content of a list or an object.
    return event == Event::array_start || event == Event::object_start;
  });
}

bool is_named_yaml(const Path& file) {
  const std::string extension = lower_case(file.extension().native());
  return extension == ".yaml" || extension == ".yml";
}

}  // namespace

JobText::JobText(Path file, std::string remedy)
    : file_(std::move(file)),
      remedy_(std::move(remedy)),
      is_yaml_(is_named_yaml(file_)),
      text_(read_json_text(file_, remedy_, limits::kSettings)) {
  // Lines are counted by their line feeds.
  if (text_.find('\n') == std::string::npos) std::ranges::replace(text_, '\r', '\n');
  if (!is_yaml_) blank_out_extras(text_);
}

void JobText::for_each_value(const ValueVisitor& visit) const {
  if (!is_yaml_) return visit_json(text_, visit);
  static_cast<void>(parse_yaml(text_, file_, remedy_, visit));
}

// In YAML a bare key is null, which leaves a stage out, where an empty section would run it.
void JobText::refuse_bare_stage(const Json& job) const {
  for (const std::string stage :
       {"prune_experts", "rotate", "smooth", "correct", "prune", "quantize", "kv_cache"}) {
    if (!job.contains(stage) || !job[stage].is_null()) continue;
    const Index number = line_of({stage});
    std::istringstream lines(text_);
    std::string line;
    for (Index i = 0; i < number; ++i) std::getline(lines, line);
    if (line.find("null") != line.npos || line.find('~') != line.npos) continue;
    throw InputError(file_, fmt::format("line {}: '{}' has nothing under it", number, stage),
                     "write `" + stage + ": {}` to run it with its defaults, or remove the line");
  }
}

Json JobText::parse() const {
  Json job = is_yaml_ ? parse_yaml(text_, file_, remedy_)
                      : parse_json(text_, file_, remedy_, limits::kSettings);
  if (!job.is_object()) {
    throw InputError(file_,
                     fmt::format("holds {} where a {} belongs", brief(job),
                                 is_yaml_ ? "YAML mapping" : "JSON object"),
                     remedy_);
  }
  std::vector<std::map<std::string, Index>> key_lines;  // Of each open object or list.
  for_each_value([&](const JsonPath& path, Index line) {
    key_lines.resize(path.size());
    const auto [first, is_new] = key_lines.back().try_emplace(path.back(), line);
    if (is_new) return;
    throw InputError(
        file_,
        fmt::format("line {}: the key {} is also on line {}, and either could be meant", line,
                    brief(path.back()), first->second),
        "keep one of the two");
  });
  if (is_yaml_) refuse_bare_stage(job);
  return job;
}

Index JobText::line_of(const JsonPath& path) const {
  Index found = 1;
  for_each_value([&](const JsonPath& each, Index line) {
    if (each == path) found = line;
  });
  return found;
}

}  // namespace shardpress
