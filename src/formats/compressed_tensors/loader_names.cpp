#include "formats/compressed_tensors/loader_names.h"

#include <set>

#include "base/strings.h"
#include "models/tensor_names.h"
#include "tensors/module_pattern.h"

namespace shardpress {
namespace {

constexpr const char* kOutsideBlocks = R"(re:(?!.*\.\d+\.))";
constexpr const char* kRouters = R"(re:.*\.(gate|router)$)";

class Entries {
 public:
  void add(std::string entry) {
    if (seen_.insert(entry).second) list_.push_back(std::move(entry));
  }
  [[nodiscard]] const std::vector<std::string>& list() const { return list_; }

 private:
  std::set<std::string> seen_;
  std::vector<std::string> list_;
};

// transformers takes the first group with "experts" in an expression for that of the mixtures.
std::string expression_for(const std::string& module) {
  constexpr std::string_view kWord = "experts";
  std::string text = escape_regex(module);
  if (const std::size_t at = text.find(kWord); at != text.npos)
    text.replace(at, kWord.size(), "expert[s]");
  return "re:" + text + "$";
}

std::string expression_for_any_block(const std::string& starred) {
  std::vector<std::string> parts;
  for (const std::string_view part : parts_of(starred))
    parts.push_back(part == "*" ? R"(\d+)" : escape_regex(part));
  return "re:" + join(parts, R"(\.)") + "$";
}

}  // namespace

bool is_representative(const std::string& module) {
  const std::string experts = experts_of(module);
  return experts.empty() || module.compare(experts.size(), 3, ".0.") == 0;
}

std::string LoaderNames::View::mixture_of(const std::string& module) const {
  const LoaderClass::Renamed renamed = rename(module);
  // The name ends in the projection and, unless the experts are merged, the expert's number.
  std::string name = renamed.modules.front();
  for (int parts = renamed.converted ? 1 : 2; parts > 0; --parts)
    name = name.substr(0, name.rfind('.'));
  return name;
}

LoaderNames::LoaderNames(const std::vector<LoaderClass>& classes, const Modules& modules) {
  for (const LoaderClass& each : classes) views_.push_back({each, each.lacks_base(modules)});
}

LoaderNames::Modules LoaderNames::entries(const Modules& modules, const char* after_mixture) const {
  Entries entries;
  for (const std::string& module : modules) {
    if (!is_representative(module)) continue;
    // vLLM looks a mixture up under its first expert's "gate_proj", whatever that is called on
    // disk.
    if (const std::string experts = experts_of(module); !experts.empty()) {
      entries.add("re:" + escape_regex(experts) + after_mixture);
      for (const View& view : views_)
        entries.add("re:" + escape_regex(view.mixture_of(module)) + after_mixture);
      continue;
    }
    entries.add(module);
    for (const View& view : views_) {
      const LoaderClass::Renamed renamed = view.rename(module);
      for (const std::string& name : renamed.modules) {
        if (name == module || !view.loader.is_linear(name)) continue;
        if (view.loader.engine() == Engine::kTransformers) {
          entries.add(name);
        } else if (renamed.by_rule) {
          // vLLM would rename a plain entry once more.
          entries.add(expression_for(name));
        }
      }
    }
  }
  return entries.list();
}

LoaderNames::Modules LoaderNames::targets(const Modules& modules) const {
  return entries(modules, R"(\.)");
}

LoaderNames::Modules LoaderNames::ignore(const Modules& modules) const {
  return entries(modules, R"((\.|$))");
}

LoaderNames::Modules LoaderNames::guards(const Modules& dense, const Modules& quantized) const {
  Entries candidates;
  candidates.add(kOutsideBlocks);
  for (const std::string& module : dense) {
    if (module.ends_with(".gate")) candidates.add(kRouters);
    const std::string_view tower = tower_of(module);
    if (!tower.empty() && block_of(module))
      candidates.add(R"(re:(.*\.)?)" + escape_regex(tower) + R"(\.)");
  }
  for (const View& view : views_) {
    for (const std::string& name : view.loader.unstored())
      candidates.add(expression_for_any_block(name));
  }

  Modules names;
  for (const std::string& module : quantized) {
    if (!is_representative(module)) continue;
    names.push_back(module);
    for (const View& view : views_)
      std::ranges::copy(view.rename(module).modules, std::back_inserter(names));
  }
  Modules guards = candidates.list();
  std::erase_if(guards, [&](const std::string& text) {
    const ModulePattern guard(text, "config.json");
    return std::ranges::any_of(names, [&](const std::string& name) { return guard.matches(name); });
  });
  return guards;
}

LoaderNames::Modules LoaderNames::plain(const Modules& modules, Engine engine) const {
  Entries entries;
  for (const std::string& module : modules) {
    if (!is_representative(module)) continue;
    const std::string experts = experts_of(module);
    entries.add(experts.empty() ? module : experts);
    for (const View& view : views_) {
      if (view.loader.engine() != engine) continue;
      if (!experts.empty()) {
        entries.add(view.mixture_of(module));
        continue;
      }
      const LoaderClass::Renamed renamed = view.rename(module);
      for (const std::string& name : renamed.modules) {
        if (renamed.by_rule && view.loader.is_linear(name)) entries.add(name);
      }
    }
  }
  return entries.list();
}

}  // namespace shardpress
