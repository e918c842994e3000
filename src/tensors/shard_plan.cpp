#include "tensors/shard_plan.h"

#include <fmt/format.h>

#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/json.h"
#include "base/strings.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

constexpr Index kWidestElement = 8;

}  // namespace

std::string PlannedShard::header() const {
  return make_safetensors_header({tensors.begin(), tensors.end()});
}

Index PlannedShard::tensor_bytes() const {
  Index bytes = 0;
  for (const PlannedTensor& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

std::vector<ShardGroup> plan_shards(std::vector<std::vector<PlannedTensor>> sets, Index max_bytes) {
  std::vector<ShardGroup> groups;
  Index shards = 0;
  for (std::vector<PlannedTensor>& set : sets) {
    std::ranges::sort(set, {}, [](const PlannedTensor& tensor) {
      return std::tuple<Index, const std::string&, Index, const std::string&>(
          tensor.series, tensor.whole, -tensor.bytes(), tensor.name);
    });
    ShardGroup& group = groups.emplace_back();
    Index bytes = 0;
    for (auto first = set.begin(); first != set.end();) {
      auto end = first;
      Index size = 0;
      for (; end != set.end() && end->whole == first->whole; ++end) size += end->bytes();
      if (group.empty() || bytes + size > max_bytes ||
          group.back().tensors.back().series != first->series) {
        group.push_back({.number = shards++});
        bytes = 0;
      }
      bytes += size;
      std::move(first, end, std::back_inserter(group.back().tensors));
      first = end;
    }
  }
  for (ShardGroup& group : groups) {
    for (PlannedShard& shard : group) {
      shard.name = fmt::format("model-{:05}-of-{:05}.safetensors", shard.number + 1, shards);
      const auto keeps_alignment = [](const PlannedTensor& tensor) {
        return tensor.bytes() % kWidestElement == 0;
      };
      std::ranges::sort(std::ranges::stable_partition(shard.tensors, keeps_alignment),
                        is_stored_before);
    }
  }
  return groups;
}

void spread_experts(std::vector<PlannedTensor>& block, Index max_bytes) {
  constexpr Index kMostSeries = 16;
  std::vector<std::pair<PlannedTensor*, Index>> numbered;
  Index bytes = 0;
  for (PlannedTensor& tensor : block) {
    const std::string experts = tensor.is_computed() ? experts_of(tensor.whole) : "";
    if (experts.empty()) continue;
    Index expert = 0;  // It stays so if the number is too large.
    std::from_chars(&tensor.whole[experts.size() + 1], std::to_address(tensor.whole.end()), expert);
    numbered.emplace_back(&tensor, expert);
    bytes += tensor.bytes();
  }
  const auto series = static_cast<Index>(std::bit_floor(
      static_cast<std::size_t>(std::min(bytes / ceil_div(max_bytes, kMostSeries), kMostSeries))));
  if (series < 2) return;
  for (const auto& [tensor, expert] : numbered) tensor->series = 1 + expert % series;
}

Index count_series(const ShardGroup& group) {
  return group.empty() ? 1 : std::max<Index>(1, group.back().tensors.front().series);
}

void warn_of_tiny_shards(Index max_bytes, Log& log) {
  constexpr Index kKilobyte = 1000;
  if (max_bytes >= kKilobyte) return;
  log.warn(
      fmt::format("a shard may hold only {}, so each layer gets a file of its own; if more "
                  "was meant, give the size a unit, such as 5GB",
                  counted(max_bytes, "byte")));
}

// The text is what `pretty` would give. A JSON tree would take several times its memory.
std::string make_index(const std::vector<ShardGroup>& groups) {
  constexpr std::size_t kAroundEntry = 12;
  std::vector<std::pair<std::string_view, std::string_view>> entries;
  Index bytes = 0;
  std::size_t length = 0;
  for (const PlannedShard& shard : groups | std::views::join) {
    bytes += shard.tensor_bytes();
    for (const PlannedTensor& tensor : shard.tensors) {
      entries.emplace_back(tensor.name, shard.name);
      length += tensor.name.size() + shard.name.size() + kAroundEntry;
    }
  }
  std::ranges::sort(entries);
  std::string text =
      pretty({{"metadata", {{"total_size", bytes}}}, {"weight_map", Json::object()}});
  if (entries.empty()) return text;
  text.reserve(text.size() + length + kAroundEntry);
  text.resize(text.rfind('{') + 1);
  const auto in_quotes = [](std::string_view name) {
    std::string line = pretty(name);
    line.pop_back();
    return line;
  };
  for (const auto& [tensor, file] : entries)
    text += fmt::format("\n    {}: {},", in_quotes(tensor), in_quotes(file));
  text.pop_back();
  text += "\n  }\n}\n";
  return text;
}

}  // namespace shardpress
