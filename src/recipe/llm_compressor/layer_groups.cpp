#include "recipe/llm_compressor/layer_groups.h"

#include <algorithm>

#include "base/json.h"
#include "base/strings.h"
#include "tensors/module_pattern.h"

namespace shardpress {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kAllLinears = "Linear";
constexpr const char* kHead = "lm_head";

bool takes_all_linears(const LayerGroup& group) {
  return std::ranges::count(group.targets, kAllLinears) > 0;
}

// Layers that engines fuse may stand in several groups, as long as those say the same.
std::vector<LayerGroup> merge_equal(const std::vector<LayerGroup>& groups) {
  std::vector<LayerGroup> merged;
  for (const LayerGroup& group : groups) {
    const auto equal = std::ranges::find(merged, group.section, &LayerGroup::section);
    if (equal == merged.end()) {
      merged.push_back(group);
    } else {
      std::ranges::copy(group.targets, std::back_inserter(equal->targets));
    }
  }
  return merged;
}

std::string as_expression(const std::string& entry) {
  if (entry == kAllLinears) return ".*";
  if (entry == "Embedding") return ".*embed_tokens$";
  return entry.starts_with("re:") ? entry.substr(3) : escape_regex(entry) + "$";
}

std::string unless(const Names& entries) {
  std::string guards;
  for (const std::string& entry : entries) guards += "(?!" + as_expression(entry) + ")";
  return guards;
}

// Layers that engines fuse must fall under one override, so a group has one for all its targets. A
// later override wins anyway, and only the earlier groups' targets must be kept out.
std::string match_of(const GroupedModifier& modifier, std::size_t group, const std::string& where) {
  Names choices;
  for (const std::string& target : modifier.groups[group].targets) {
    Names stronger = modifier.ignore;
    for (std::size_t earlier = 0; earlier < group; ++earlier) {
      std::ranges::copy_if(modifier.groups[earlier].targets, std::back_inserter(stronger),
                           [&](const std::string& other) {
                             return ModulePattern(other, where).outranks({target, where});
                           });
    }
    if (stronger.empty() && modifier.groups[group].targets.size() == 1 && target != "Embedding")
      return target;
    const std::string own = as_expression(target);
    choices.push_back(stronger.empty() ? own : unless(stronger) + "(?:" + own + ")");
  }
  return "re:" + join(choices, "|");
}

bool names_head(const Names& entries, const std::string& where) {
  return std::ranges::any_of(
      entries, [&](const std::string& each) { return ModulePattern(each, where).matches(kHead); });
}

bool quantizes_head(const GroupedModifier& modifier, const std::string& where) {
  return modifier.stage == "quantize" && !names_head(modifier.ignore, where) &&
         std::ranges::any_of(modifier.groups, [&](const LayerGroup& group) {
           return names_head(group.targets, where);
         });
}

// The head is never pruned, so it counts as ignored by every modifier that prunes.
Names take_common_ignore(std::vector<GroupedModifier>& modifiers, const std::string& where) {
  const bool spares_head = std::ranges::none_of(
      modifiers, [&](const GroupedModifier& each) { return quantizes_head(each, where); });
  Names common = modifiers.front().ignore;
  std::erase_if(common, [&](const std::string& entry) {
    return std::ranges::any_of(modifiers, [&](const GroupedModifier& each) {
      return std::ranges::count(each.ignore, entry) == 0;
    });
  });
  if (spares_head && !names_head(common, where)) common.emplace_back(kHead);
  for (GroupedModifier& each : modifiers) {
    std::erase_if(each.ignore, [&](const std::string& entry) {
      return std::ranges::count(common, entry) > 0 || (spares_head && entry == kHead);
    });
  }
  return common;
}

}  // namespace

void write_layer_groups(std::vector<GroupedModifier> modifiers, const std::string& where,
                        Json& job) {
  if (modifiers.empty()) return;
  for (const GroupedModifier& modifier : modifiers) {
    if (quantizes_head(modifier, where)) job["include"] = Json::array({kHead});
  }
  job["ignore"] = take_common_ignore(modifiers, where);
  Names begun;
  for (GroupedModifier& modifier : modifiers) {
    modifier.groups = merge_equal(modifier.groups);
    std::ranges::stable_partition(modifier.groups, takes_all_linears);
    for (std::size_t i = 0; i < modifier.groups.size(); ++i) {
      const LayerGroup& group = modifier.groups[i];
      const std::string match = match_of(modifier, i, where);
      if (match == kAllLinears && std::ranges::count(begun, modifier.stage) == 0) {
        job[modifier.stage] = group.section;
      } else {
        job["overrides"].push_back({{"match", match}, {modifier.stage, group.section}});
      }
      begun.push_back(modifier.stage);
    }
  }
}

}  // namespace shardpress
