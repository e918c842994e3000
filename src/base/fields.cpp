#include "base/fields.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

namespace shardpress {
namespace {

constexpr const char* kRemedy = "correct the value, or copy the file again from its source";

bool is_index(const Json& value) {
  return value.is_number_unsigned() ? value.get<Index>() >= 0 : value.is_number_integer();
}

}  // namespace

Fields::Fields(const Json& object, std::string file, std::string prefix)
    : object_(&object), file_(std::move(file)), prefix_(std::move(prefix)) {}

bool Fields::has(const std::string& key) const {
  const auto found = object_->find(key);
  return found != object_->end() && !found->is_null();
}

bool Fields::is_null(const std::string& key) const {
  return object_->contains(key) && object_->at(key).is_null();
}

bool Fields::has_content(const std::string& key) const { return has(key) && !require(key).empty(); }

bool Fields::is_text(const std::string& key) const { return has(key) && require(key).is_string(); }

bool Fields::is_number(const std::string& key) const {
  return has(key) && require(key).is_number();
}

bool Fields::is_list(const std::string& key) const { return has(key) && require(key).is_array(); }

std::vector<std::string> Fields::keys() const {
  std::vector<std::string> keys;
  for (const auto& member : object_->items()) keys.push_back(member.key());
  return keys;
}

Index Fields::integer(const std::string& key, std::optional<Index> fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (!is_index(require(key))) expected(key, "a whole number");
  return require(key).get<Index>();
}

Index Fields::count(const std::string& key, std::optional<Index> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Index value = integer(key);
  if (value < 1 || value > std::numeric_limits<std::int32_t>::max()) {
    expected(key, "a whole number from 1 to 2147483647");
  }
  return value;
}

Index Fields::count_up_to(Index limit, std::string_view unit, const std::string& key,
                          std::optional<Index> fallback) const {
  check_limit(key, integer(key, fallback), limit, unit);
  return count(key, fallback);
}

double Fields::number(const std::string& key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (!require(key).is_number()) expected(key, "a number");
  return require(key).get<double>();
}

double Fields::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (has(key) && value <= 0) expected(key, "a number above 0");
  return value;
}

bool Fields::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!require(key).is_boolean()) expected(key, "true or false");
  return require(key).get<bool>();
}

std::string Fields::text(const std::string& key, const std::optional<std::string>& fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (!require(key).is_string()) expected(key, "a string");
  return require(key).get<std::string>();
}

std::vector<std::string> Fields::texts(const std::string& key) const {
  if (!has(key)) return {};
  const Json& list = require(key);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_string))) {
    expected(key, "a list of strings");
  }
  return list.get<std::vector<std::string>>();
}

std::vector<Index> Fields::sizes(const std::string& key) const {
  const Json& list = require(key);
  const auto is_size = [](const Json& value) { return is_index(value) && value.get<Index>() >= 0; };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_size)) {
    expected(key, "a list of sizes");
  }
  return list.get<std::vector<Index>>();
}

std::vector<double> Fields::numbers(const std::string& key) const {
  if (!has(key)) return {};
  if (!is_list(key)) expected(key, "a list of numbers");
  std::vector<double> values;
  for (const Json& value : require(key)) {
    if (value.is_number() || value.is_null()) {
      values.push_back(value.is_null() ? 0 : value.get<double>());
      continue;
    }
    // Python writes the bare word, and transformers 5 an object around it.
    const std::string text = value.dump();
    if (text.find("Infinity") == text.npos) expected(key, "a list of numbers");
    values.push_back(text.find('-') == text.npos ? HUGE_VAL : -HUGE_VAL);
  }
  return values;
}

Fields Fields::object(const std::string& key) const {
  static const Json empty = Json::object();
  if (has(key) && !require(key).is_object()) expected(key, "an object");
  return {has(key) ? require(key) : empty, file_, prefix_ + key + "."};
}

InputError Fields::error(const std::string& key, const std::string& problem,
                         const std::string& remedy) const {
  return {file_, "'" + prefix_ + key + "' " + problem, remedy};
}

void Fields::check_limit(const std::string& key, Index found, Index limit,
                         std::string_view unit) const {
  if (found > limit) refuse_excess(file_, "'" + prefix_ + key + "'", limit, unit, kRemedy);
}

const Json& Fields::require(const std::string& key) const {
  if (!has(key)) throw error(key, "is missing", "add it, or copy the file again from its source");
  return object_->at(key);
}

void Fields::expected(const std::string& key, const std::string& what) const {
  throw error(key, "is " + brief(require(key)) + ", but must be " + what, kRemedy);
}

}  // namespace shardpress
