#include "formats/modelopt/exclusions.h"

#include <algorithm>
#include <set>
#include <string_view>

namespace shardpress {
namespace {

// vLLM finds an entry, without any star at its end, anywhere in a name.
const std::string* first_containing(const std::vector<std::string>& names, std::string_view entry) {
  if (entry.ends_with('*')) entry.remove_suffix(1);
  const auto found = std::ranges::find_if(
      names, [&](const std::string& name) { return name.find(entry) != name.npos; });
  return found == names.end() ? nullptr : &*found;
}

std::string widest_exclusion(const std::string& module, const std::vector<std::string>& quantized) {
  for (std::size_t dot = module.find('.'); dot != module.npos; dot = module.find('.', dot + 1)) {
    for (const std::size_t length : {dot, dot + 1}) {
      std::string entry = module.substr(0, length) + '*';
      if (first_containing(quantized, entry) == nullptr) return entry;
    }
  }
  return module;
}

}  // namespace

std::vector<std::string> list_exclusions(const std::vector<std::string>& dense,
                                         const std::vector<std::string>& quantized) {
  std::set<std::string> entries;
  for (const std::string& module : dense) entries.insert(widest_exclusion(module, quantized));
  return {entries.begin(), entries.end()};
}

EngineVerdicts misread_exclusions(const std::vector<std::string>& entries,
                                  const std::vector<std::string>& quantized, bool is_mixed) {
  EngineVerdicts verdicts;
  const auto check = [&](Engine engine, std::string_view entry, const char* why) {
    if (const std::string* module = first_containing(quantized, entry))
      verdicts.try_emplace(engine, Loading::kMisreads, *module + why);
  };
  for (const std::string& entry : entries) {
    check(Engine::kVllm, entry, ", whose name contains that of a dense layer");
    for (const char* layer : {".q_a_proj", ".q_b_proj", ".kv_a_proj_with_mqa", ".kv_b_proj"}) {
      if (entry.ends_with(layer))
        check(Engine::kSglang, layer, ", which it takes to be dense if that of any block is");
    }
  }
  for (const char* tower : {"vision_tower", "vision_model", "vit_large_projector"}) {
    if (!is_mixed) check(Engine::kVllm, tower, ", since it takes all of a tower to be dense");
  }
  return verdicts;
}

}  // namespace shardpress
