#pragma once

// Which layers take which of a recipe's settings.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace shardpress {

struct LayerGroup {
  /// A job's section `quantize` or `prune`.
  nlohmann::json section;
  std::vector<std::string> targets;
};

/// A modifier that quantizes or prunes. A layer takes the group whose target is the most specific.
struct GroupedModifier {
  /// "quantize" or "prune".
  std::string stage;
  std::vector<LayerGroup> groups;
  std::vector<std::string> ignore;
};

/// Writes the job's `ignore`, `include`, `overrides` and the sections of the stages. Where two
/// modifiers of a stage take a layer, the later one has it. Throws an `InputError` that names
/// `where` at a malformed expression.
void write_layer_groups(std::vector<GroupedModifier> modifiers, const std::string& where,
                        nlohmann::json& job);

}  // namespace shardpress
