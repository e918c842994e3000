#include "engine/loader_class.h"

#include <nlohmann/json.hpp>

#include "models/tensor_names.h"

namespace shardpress {
namespace {

using Names = std::set<std::string>;

std::string root_of(const std::string& name) { return name.substr(0, name.find('.')); }

}  // namespace

LoaderClass::LoaderClass(Engine engine, const Json& description)
    : engine_(engine),
      base_(description.value("base", "")),
      roots_(description.value("roots", Names())),
      not_linear_(description.value("not_linear", Names())),
      dense_(description.value("dense", Names())),
      unstored_(description.value("unstored", Names())) {
  for (const Json& each : description.value("rules", Json::array())) {
    Rule rule{.within = each.value("within", std::vector<std::string>{""}),
              .to = each.at("to"),
              .converts = each.value("converts", false)};
    for (const Json& pattern : each.at("from")) rule.from.emplace_back(pattern, "loaders.jsonl");
    rules_.push_back(std::move(rule));
  }
}

std::vector<std::string> LoaderClass::Rule::apply(const std::string& key) const {
  const auto prefix =
      std::ranges::find_if(within, [&](const std::string& each) { return key.starts_with(each); });
  if (prefix == within.end()) return {};
  const std::string_view rest = std::string_view(key).substr(prefix->size());
  const auto pattern =
      std::ranges::find_if(from, [&](const Regex& each) { return each.find(rest).has_value(); });
  if (pattern == from.end()) return {};
  // A renaming with several targets has one for each of its expressions.
  if (!converts && to.size() == from.size())
    return {*prefix + pattern->replace(rest, to[pattern - from.begin()])};
  std::vector<std::string> keys;
  keys.reserve(to.size());
  for (const std::string& target : to) keys.push_back(*prefix + pattern->replace(rest, target));
  return keys;
}

LoaderClass::Renamed LoaderClass::rename(const std::string& module, bool is_backbone) const {
  Renamed renamed{{module + std::string(kWeightSuffix)}};
  // Every renaming applies in turn, and then at most one conversion.
  for (const bool converts : {false, true}) {
    for (const Rule& rule : rules_) {
      if (rule.converts != converts || renamed.converted) continue;
      std::vector<std::string> keys = rule.apply(renamed.modules.front());
      if (keys.empty()) continue;
      renamed = {std::move(keys), converts, true};
    }
  }
  for (std::string& name : renamed.modules) {
    if (name.ends_with(kWeightSuffix)) name.resize(name.size() - kWeightSuffix.size());
    if (roots_.empty() || roots_.contains(root_of(name))) continue;
    if (is_backbone) {
      name.insert(0, base_ + ".");
    } else if (root_of(name) == base_) {
      name.erase(0, base_.size() + 1);
    }
  }
  return renamed;
}

bool LoaderClass::lacks_base(const std::vector<std::string>& modules) const {
  return roots_.contains(base_) && std::ranges::none_of(modules, [&](const std::string& module) {
           return root_of(rename(module, false).modules.front()) == base_;
         });
}

void LoaderClass::wrap(const LoaderClass& inner) {
  for (Rule rule : inner.rules_) {
    rule.within = {""};
    rules_.push_back(std::move(rule));
  }
}

bool LoaderClass::is_linear(const std::string& name) const {
  return !not_linear_.contains(without_numbers(name));
}

bool LoaderClass::needs_dense(const std::string& name) const {
  return !is_linear(name) || dense_.contains(without_numbers(name));
}

}  // namespace shardpress
