#include "recipe/schema.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "recipe/built_in.h"

namespace shardpress {
namespace {

const Json& root_schema() {
  static const Json schema = Json::parse(job_schema());
  return schema;
}

bool has_type(const Json& value, const Json& type) {
  if (type.is_array()) {
    return std::any_of(type.begin(), type.end(), [&](auto& one) { return has_type(value, one); });
  }
  return type == "integer" ? value.is_number_integer() : type == value.type_name();
}

std::string plain(const Json& value) {
  return value.is_string() ? value.get<std::string>() : brief(value);
}

std::string list_of(const Json& values, std::string_view separator) {
  std::vector<std::string> names;
  for (const Json& value : values) names.push_back(plain(value));
  return join(names, separator);
}

void collect_keys(const Json& schema, const std::string& prefix, std::vector<std::string>& keys) {
  if (!schema.contains("properties")) return;
  for (const auto& member : schema.at("properties").items()) {
    keys.push_back(prefix + member.key());
    collect_keys(member.value(), prefix + member.key() + ".", keys);
  }
}

// The remedy for an unknown key, which may be misspelt, or spelt right in the wrong section.
std::string advise_on_key(const std::string& prefix, const std::string& name, const Json& known) {
  std::vector<std::string> meant;
  for (const std::string& key : job_keys()) {
    if (key == name || key.ends_with("." + name)) meant.push_back(key);
  }
  if (!meant.empty()) return "did you mean '" + join(meant, "' or '") + "'?";
  std::vector<std::string> own;
  for (const auto& member : known.items()) own.push_back(member.key());
  const std::string near = nearest(name, own);
  return near.empty() ? "the keys there are " + join(own, ", ")
                      : "did you mean '" + prefix + near + "'?";
}

// JSON for a list or a section, as it might have been meant.
std::string example_of(const Json& value, const Json& schema) {
  if (schema.at("type") == "array" && schema.at("items").value("type", "") == "string")
    return brief(Json::array({value.is_string() ? value : Json("...")}));
  return schema.at("type") == "object" ? R"({"KEY": VALUE})" : "";
}

class Checker {
 public:
  Checker(const std::string& where, const JobText* text) : where_(where), text_(text) {}

  void check(Json& value, const Json& schema, const std::string& key) {
    if (schema.contains("$ref")) {
      const Json::json_pointer pointer(schema.at("$ref").get<std::string>().substr(1));
      return check(value, root_schema().at(pointer), key);
    }
    if (!has_type(value, schema.at("type"))) {
      const std::string example = example_of(value, schema);
      refuse(value, schema, key,
             "of type " + list_of(schema.at("type"), " or ") +
                 (example.empty() ? "" : ", as in " + example));
    }
    if (schema.contains("enum")) check_choice(value, schema, key);
    if (value.is_number()) check_bounds(value, schema, key);
    if (schema.contains("not") && value == schema.at("not").at("const")) {
      refuse(value, schema, key, "another value");
    }
    if (schema.contains("pattern") && !fits(plain(value), schema.at("pattern"))) {
      refuse(value, schema, key, "of another form");
    }
    for (std::size_t i = 0; value.is_array() && i < value.size(); ++i) {
      path_.push_back(std::to_string(i));
      check(value[i], schema.at("items"), key);
      path_.pop_back();
    }
    if (value.is_object()) check_members(value, schema, key.empty() ? key : key + ".");
  }

 private:
  [[nodiscard]] std::string line() const {
    return text_ == nullptr ? "" : fmt::format("line {}: ", text_->line_of(path_));
  }

  [[noreturn]] void refuse(const Json& value, const Json& schema, const std::string& key,
                           const std::string& expected) const {
    const std::string description = schema.value("description", "");
    throw InputError(
        where_, fmt::format("{}'{}' is {}, but must be {}", line(), key, brief(value), expected),
        description.empty() ? "correct the value" : "correct it. " + description);
  }

  // The patterns take ASCII alone, and a flag need not be the valid UTF-8 that matching requires.
  [[nodiscard]] bool fits(const std::string& text, const std::string& pattern) const {
    return std::ranges::all_of(text, [](char byte) { return (byte & 0x80) == 0; }) &&
           Regex(pattern, where_).find(text);
  }

  void check_choice(Json& value, const Json& schema, const std::string& key) const {
    for (const Json& choice : schema.at("enum")) {
      if (lower_case(plain(choice)) != lower_case(plain(value))) continue;
      value = choice;
      return;
    }
    refuse(value, schema, key, "one of " + list_of(schema.at("enum"), ", "));
  }

  void check_bounds(const Json& value, const Json& schema, const std::string& key) const {
    const auto check_bound = [&](const char* bound, const char* wording, const auto& holds) {
      if (schema.contains(bound) && !holds(value.get<double>(), schema.at(bound).get<double>())) {
        refuse(value, schema, key, wording + brief(schema.at(bound)));
      }
    };
    check_bound("minimum", "at least ", std::greater_equal{});
    check_bound("maximum", "at most ", std::less_equal{});
    check_bound("exclusiveMaximum", "below ", std::less{});
  }

  void check_members(Json& object, const Json& schema, const std::string& prefix) {
    const Json& known = schema.at("properties");
    for (auto member = object.begin(); member != object.end();) {
      path_.push_back(member.key());
      if (!known.contains(member.key())) {
        throw InputError(where_, line() + "unknown key '" + prefix + member.key() + "'",
                         advise_on_key(prefix, member.key(), known));
      }
      if (member->is_null()) {
        member = object.erase(member);
      } else {
        check(*member, known.at(member.key()), prefix + member.key());
        ++member;
      }
      path_.pop_back();
    }
  }

  const std::string& where_;
  const JobText* text_;
  JsonPath path_;
};

void fill_defaults(Json& object, const Json& schema) {
  for (const auto& member : schema.at("properties").items()) {
    if (member.value().contains("default"))
      object.emplace(member.key(), member.value().at("default"));
    if (member.value().contains("properties") && object.contains(member.key())) {
      fill_defaults(object.at(member.key()), member.value());
    }
  }
}

}  // namespace

void check_against_schema(Json& job, const std::string& where, const JobText* text) {
  Checker(where, text).check(job, root_schema(), "");
}

void fill_defaults(Json& job) { fill_defaults(job, root_schema()); }

std::vector<std::string> job_keys() {
  std::vector<std::string> keys;
  collect_keys(root_schema(), "", keys);
  return keys;
}

}  // namespace shardpress
