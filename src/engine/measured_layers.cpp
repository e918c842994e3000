#include "engine/measured_layers.h"

namespace shardpress {
namespace {

// If vLLM fuses `module` with others, the name of the first module of that fused set.
std::optional<std::string> first_of_set(const ModelFacts& facts, const std::string& module) {
  for (const std::vector<std::string>& set : facts.fused) {
    for (const std::string& tail : set) {
      if (module.ends_with("." + tail))
        return module.substr(0, module.size() - tail.size()) + set.front();
    }
  }
  return std::nullopt;
}

void join_fused_sets(const ModelFacts& facts, Inventory& model) {
  std::vector<FusedSet> sets;
  std::map<std::string, std::size_t> places;
  for (FusedSet& set : model.sets) {
    std::optional<std::string> first;
    for (const LinearSpec& linear : set.layers) {
      if (!first) first = first_of_set(facts, linear.module);
    }
    const std::size_t place =
        first ? places.try_emplace(*first, sets.size()).first->second : sets.size();
    if (place == sets.size()) {
      sets.push_back(std::move(set));
      continue;
    }
    sets[place].on_request |= set.on_request;
    std::ranges::move(set.layers, std::back_inserter(sets[place].layers));
  }
  model.sets = std::move(sets);
}

}  // namespace

bool needs_dense(const LoaderClass& loader, const std::string& module, bool is_backbone) {
  if (!experts_of(module).empty()) return false;
  return std::ranges::any_of(loader.rename(module, is_backbone).modules,
                             [&](const std::string& name) { return loader.needs_dense(name); });
}

void correct_inventory(const ModelFacts& facts, Inventory& model) {
  join_fused_sets(facts, model);
  std::vector<std::string> modules;
  for (const LinearSpec* linear : model.linears()) modules.push_back(linear->module);
  for (const LoaderClass& loader : facts.classes) {
    const bool is_backbone = loader.lacks_base(modules);
    for (FusedSet& set : model.sets) {
      set.on_request |= std::ranges::any_of(set.layers, [&](const LinearSpec& linear) {
        return needs_dense(loader, linear.module, is_backbone);
      });
    }
  }
}

}  // namespace shardpress
