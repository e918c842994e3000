#include "recipe/llm_compressor/recipe_section.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace shardpress {

RecipeSection::RecipeSection(const Json& values, RecipeFile& file, JsonPath path, std::string label)
    : values_(values), file_(file), path_(std::move(path)), label_(std::move(label)) {}

const Json& RecipeSection::take(const std::string& key) {
  static const Json kAbsent;
  read_.insert(key);
  return values_.contains(key) ? values_[key] : kAbsent;
}

RecipeSection RecipeSection::section(const std::string& key) {
  static const Json kEmpty = Json::object();
  const Json& value = take(key);
  if (!value.is_object() && !value.is_null())
    refuse(key, "is " + brief(value) + ", where keys with values belong", "check its indentation");
  JsonPath path = path_;
  path.push_back(key);
  const bool is_modifier = key.ends_with("Modifier") || label_.empty();
  return {value.is_null() ? kEmpty : value, file_, path, is_modifier ? key : label_ + "." + key};
}

double RecipeSection::number(const std::string& key, std::optional<double> fallback) {
  const Json& value = take(key);
  if (value.is_number()) return value;
  // llm-compressor reads a number in quotes too.
  const Json unquoted = value.is_string() ? Json::parse(word(key), nullptr, false) : Json();
  if (unquoted.is_number()) return unquoted;
  if (value.is_null() && fallback) return *fallback;
  refuse(key, value.is_null() ? "is missing" : "is " + brief(value), "give one number");
}

std::string RecipeSection::word(const std::string& key) {
  const Json& value = take(key);
  if (value.is_null()) return "";
  return lower_case(value.is_string() ? value.get<std::string>() : brief(value));
}

std::vector<std::string> RecipeSection::names(const std::string& key) {
  const Json& value = take(key);
  if (value.is_string()) return {value.get<std::string>()};
  if (!value.is_object() && std::ranges::all_of(value, &Json::is_string))
    return fields().texts(key);
  refuse(key, "is " + brief(value), "give a name, or a list of names");
}

void RecipeSection::pass_over(std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (!take(key).is_null()) passed_.emplace_back(key);
  }
}

void RecipeSection::require_default(const std::string& key, const Json& usual) {
  const Json& value = take(key);
  if (value.empty()) return;
  if (value != usual) lack(key, "remove it, to have its default, which is " + brief(usual));
  passed_.push_back(key);
}

void RecipeSection::finish() {
  for (const auto& [key, value] : values_.items()) {
    // llm-compressor's own state has names that end so.
    if (read_.contains(key) || value.is_null() || key.ends_with('_')) continue;
    refuse(key, "is an argument that shardpress lacks",
           suggest(key, {read_.begin(), read_.end()}) + "remove it, if the job can do without it");
  }
  if (passed_.empty()) return;
  file_.remarks.push_back(
      fmt::format("{}: passing over what is at its default or changes no weight: {}", label_,
                  join(passed_, ", ")));
}

void RecipeSection::refuse(const std::string& key, const std::string& problem,
                           const std::string& remedy) const {
  JsonPath path = path_;
  if (values_.contains(key)) path.push_back(key);
  const std::string name = label_.empty() || key.ends_with("Modifier") ? key : label_ + "." + key;
  throw InputError(
      file_.name, fmt::format("line {}: '{}' {}", file_.text.line_of(path), name, problem), remedy);
}

void RecipeSection::lack(const std::string& key, const std::string& remedy) const {
  refuse(key, fmt::format("is {}, which shardpress lacks", brief(values_.value(key, Json()))),
         remedy);
}

}  // namespace shardpress
