#include "checkpoint/loader_names.h"

#include "arch/tensor_names.h"
#include "base/regex.h"
#include "base/strings.h"

namespace shardpress {
namespace {

constexpr const char* kAnyParents = R"((.*\.)?)";
constexpr const char* kOutsideBlocks = R"(re:(?!.*\.\d+\.))";

}  // namespace

LoaderNames::LoaderNames(const std::vector<std::string>& modules) : by_names_alone_(true) {
  for (const std::string& module : modules) towers_.insert(escape_regex(tower_of(module)));
  towers_.erase("");
}

std::string LoaderNames::entry_for(const std::string& module) const {
  // vLLM looks a mixture up under the first expert's "gate_proj", whatever it is called on disk,
  // and transformers finds its group by an expression with "experts" in it.
  const std::string experts = experts_of(module);
  const std::string& path = experts.empty() ? module : experts;
  const char* end = experts.empty() ? "$" : R"(\.)";
  const std::optional<NumberedBlock> block = block_of(path);
  if (towers_.empty() || !block) return experts.empty() ? module : "re:" + escape_regex(path) + end;

  // Both rearrange the parents of a multimodal model's blocks, but keep the towers' names.
  const std::string_view tower = tower_of(path);
  const std::string place = tower.empty()
                                ? "(?!.*(" + join({towers_.begin(), towers_.end()}, "|") + "))"
                                : "(?=.*" + escape_regex(tower) + ")";
  const std::vector<std::string_view> parents = parts_of(block->prefix);
  const std::string_view list = parents[parents.size() < 3 ? 0 : parents.size() - 3];
  std::string tail = escape_regex(path.substr(list.data() - block->prefix.data()));
  // Or transformers would take the group of "shared_experts" for that of the mixture.
  constexpr std::string_view kWord = "experts";
  if (const std::size_t at = tail.find(kWord); experts.empty() && at != tail.npos) {
    tail.replace(at, kWord.size(), "expert[s]");
  }
  return "re:" + place + kAnyParents + tail + end;
}

std::vector<std::string> LoaderNames::targets(const std::vector<std::string>& modules) const {
  std::vector<std::string> entries;
  std::set<std::string> seen;
  for (const std::string& module : modules) {
    std::string entry = entry_for(module);
    if (seen.insert(entry).second) entries.push_back(std::move(entry));
  }
  return entries;
}

std::vector<std::string> LoaderNames::ignore(const std::vector<std::string>& modules) const {
  std::vector<std::string> entries = targets(modules);
  if (!by_names_alone_) return entries;
  // transformers renames some routers, such as Phi-MoE's, which are linear layers there.
  const auto is_gate = [](const std::string& module) { return module.ends_with(".gate"); };
  if (std::ranges::any_of(modules, is_gate)) entries.emplace_back(R"(re:.*\.(gate|router)$)");
  // A tied head has no tensor to be listed by, and may have any name.
  entries.emplace_back(kOutsideBlocks);
  return entries;
}

}  // namespace shardpress
