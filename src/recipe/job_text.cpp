#include "recipe/job_text.h"

#include <fmt/core.h>

#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_tokens.h"

namespace shardpress {
namespace {

bool is_space(char byte) { return byte == ' ' || byte == '\t' || byte == '\n' || byte == '\r'; }

void blank_out_extras(std::string& text) {
  char* last = nullptr;
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view token = first_json_token(std::string_view(text).substr(at));
    // One that never ends is left for the parser to refuse.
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

struct Visitor {
  std::function<void(const JsonPath& path, Index line)> value = [](const JsonPath&, Index) {};
  std::function<void(const std::string& key, Index first, Index line)> repeated_key =
      [](const std::string&, Index, Index) {};
};

// The JSON library does not tell where a value stands. Requires valid JSON.
void walk(std::string_view text, const Visitor& visit) {
  struct Open {
    bool is_list;
    Index items = 0;
    std::map<std::string, Index> key_lines;
  };
  std::vector<Open> open;
  JsonPath path;
  bool starts_item = false;
  for (Index line = 1; !text.empty() && text.front() != '\0';) {
    const std::string_view token = first_json_token(text);
    text.remove_prefix(token.size());
    if (token == "\n") ++line;
    if (is_space(token.front())) continue;
    if (token == "}" || token == "]") {
      open.pop_back();
      path.pop_back();
    } else if (starts_item) {
      Open& parent = open.back();
      path.back() =
          parent.is_list ? std::to_string(parent.items++) : Json::parse(token).get<std::string>();
      if (!parent.is_list) {
        const auto [known, is_new] = parent.key_lines.try_emplace(path.back(), line);
        if (!is_new) visit.repeated_key(path.back(), known->second, line);
      }
      visit.value(path, line);
    }
    starts_item = token == "," || token == "{" || token == "[";
    if (!starts_item || token == ",") continue;
    open.push_back({token == "["});
    path.emplace_back();
  }
}

}  // namespace

JobText::JobText(Path file, std::string remedy)
    : file_(std::move(file)),
      remedy_(std::move(remedy)),
      text_(read_json_text(file_, remedy_, limits::kSettings)) {
  // Lines are counted by their line feeds.
  if (text_.find('\n') == std::string::npos) std::ranges::replace(text_, '\r', '\n');
  blank_out_extras(text_);
}

Json JobText::parse() const {
  Json job = parse_json(text_, file_, remedy_, limits::kSettings);
  if (!job.is_object())
    throw InputError(file_, "holds " + brief(job) + " where a JSON object belongs", remedy_);
  walk(text_, {.repeated_key = [&](const std::string& key, Index first, Index line) {
         throw InputError(file_,
                          fmt::format("line {}: the key {} is also on line {}, and either could be "
                                      "meant",
                                      line, brief(key), first),
                          "keep one of the two");
       }});
  return job;
}

Index JobText::line_of(const JsonPath& path) const {
  Index found = 1;
  walk(text_, {.value = [&](const JsonPath& each, Index line) {
         if (each == path) found = line;
       }});
  return found;
}

}  // namespace shardpress
