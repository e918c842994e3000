#include "plan/layer_names.h"

#include <algorithm>

#include "engine/loader_table.h"
#include "formats/compressed_tensors/loader_names.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

// transformers merges experts as it loads them, and llm-compressor takes them apart again.
std::string name_when_loaded(const LoaderNames::View& view, const std::string& module) {
  if (const std::string experts = experts_of(module); !experts.empty())
    return view.mixture_of(module) + module.substr(experts.size());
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
  for (const std::string& module : modules) {
    if (std::string name = name_when_loaded(*view, module); name != module)
      renamed_[module] = std::move(name);
  }
}

bool LayerNames::match(const ModulePattern& pattern, const std::string& module) const {
  const auto found = renamed_.find(module);
  return pattern.matches(found == renamed_.end() ? module : found->second);
}

bool LayerNames::match(const std::vector<ModulePattern>& patterns,
                       const std::string& module) const {
  return std::ranges::any_of(patterns, [&](const auto& each) { return match(each, module); });
}

}  // namespace shardpress
