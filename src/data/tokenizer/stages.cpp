#include "data/tokenizer/stages.h"

#include <algorithm>
#include <iterator>

namespace shardpress {

std::vector<TokenizerSetting> members_of(const std::optional<TokenizerSetting>& setting,
                                         const char* list_key) {
  if (!setting) return {};
  if (setting->at("type").text() != "Sequence") return {*setting};
  std::vector<TokenizerSetting> members;
  for (const TokenizerSetting& item : setting->at(list_key).items()) {
    std::ranges::move(members_of(item, list_key), std::back_inserter(members));
    if (std::ssize(members) <= limits::kTokenizerStages) continue;
    refuse_tokenizer(item.file(), std::string("the sequence of ") + list_key,
                     limits::kTokenizerStages, "stages");
  }
  return members;
}

std::vector<Stage> read_stages(const std::vector<TokenizerSetting>& members,
                               std::span<const StageKind> kinds) {
  std::vector<Stage> stages;
  for (const TokenizerSetting& member : members) {
    const std::string type = member.at("type").text();
    const auto kind = std::ranges::find(kinds, type, &StageKind::type);
    if (kind == kinds.end()) member.unsupported("the type " + type);
    stages.push_back(kind->read(member));
  }
  return stages;
}

}  // namespace shardpress
