#include "plan/layer_names.h"

#include <algorithm>
#include <ranges>

#include "engine/loader_table.h"
#include "formats/compressed_tensors/loader_names.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

// transformers merges experts as it loads them, and llm-compressor takes them apart again, under
// the usual names of an MLP's layers.
std::string name_when_loaded(const LoaderNames::View& view, const std::string& module) {
  static const std::map<std::string_view, std::string_view> kUsual{
      {"w1", "gate_proj"}, {"w2", "down_proj"}, {"w3", "up_proj"}};
  if (const std::string experts = experts_of(module); !experts.empty()) {
    const std::string_view own = last_part(module);
    return view.mixture_of(module) +
           module.substr(experts.size(), module.size() - experts.size() - own.size()) +
           std::string(kUsual.contains(own) ? kUsual.at(own) : own);
  }
  const LoaderClass::Renamed renamed = view.rename(module);
  return renamed.converted ? module : renamed.modules.front();
}

}  // namespace

LayerNames::LayerNames(const Job& job, const StoredModel& model) {
  if (!job.matches_loaded_names) return;
  std::vector<std::string> modules;
  for (const LinearSpec* linear : model.inventory().linears()) modules.push_back(linear->module);
  const LoaderNames names(look_up_model(model.checkpoint().config(), model.inventory()).classes,
                          modules);
  const auto view = std::ranges::find(names.views(), Engine::kTransformers,
                                      [](const auto& each) { return each.loader.engine(); });
  if (view == names.views().end()) return;
  for (const std::string& module : modules) loaded_[module] = name_when_loaded(*view, module);
}

bool LayerNames::takes_stored_names(const ModulePattern& pattern) const {
  const auto [verdict, is_new] = verdicts_.try_emplace(pattern.text());
  const auto matches = [&](const std::string& name) { return pattern.matches(name); };
  if (is_new) {
    verdict->second = std::ranges::none_of(loaded_ | std::views::values, matches) &&
                      std::ranges::any_of(loaded_ | std::views::keys, matches);
  }
  return verdict->second;
}

bool LayerNames::match(const ModulePattern& pattern, const std::string& module) const {
  const auto found = loaded_.find(module);
  return pattern.matches(found == loaded_.end() || takes_stored_names(pattern) ? module
                                                                               : found->second);
}

bool LayerNames::match(const std::vector<ModulePattern>& patterns,
                       const std::string& module) const {
  return std::ranges::any_of(patterns, [&](const auto& each) { return match(each, module); });
}

}  // namespace shardpress
