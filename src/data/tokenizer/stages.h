#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "data/tokenizer/piece.h"
#include "data/tokenizer/tokenizer_file.h"

namespace shardpress {

/// The stages that a `normalizer` setting describes. Each gives one piece for one.
[[nodiscard]] std::vector<Stage> read_normalizers(const std::optional<TokenizerSetting>& setting);

/// The stages that a `pre_tokenizer` setting describes.
[[nodiscard]] std::vector<Stage> read_pre_tokenizers(
    const std::optional<TokenizerSetting>& setting);

/// The members of a setting of type `Sequence`, which are under `list_key`, with nested sequences
/// spelled out. Any other setting is its own only member.
[[nodiscard]] std::vector<TokenizerSetting> members_of(
    const std::optional<TokenizerSetting>& setting, const char* list_key);

struct StageKind {
  std::string_view type;
  Stage (*read)(const TokenizerSetting&);
};

/// Reads each member with the kind of its type, and refuses other types by name.
[[nodiscard]] std::vector<Stage> read_stages(const std::vector<TokenizerSetting>& members,
                                             std::span<const StageKind> kinds);

}  // namespace shardpress
