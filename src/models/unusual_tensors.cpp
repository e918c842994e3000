#include "models/unusual_tensors.h"

#include <fmt/ranges.h>

#include <set>

#include "models/inventory.h"

namespace shardpress {
namespace {

std::vector<TensorShape> tensors_called_for(const Architecture& model) {
  std::vector<TensorShape> tensors;
  for (const LinearSpec* linear : model.linears())
    tensors.push_back({linear->weight(), linear->stored_shape()});
  std::ranges::move(model.other_tensors(), std::back_inserter(tensors));
  return tensors;
}

// Whatever the design, what the first block has recurs in the others that the config counts. The
// reverse does not hold: a draft model's first block lacks a norm.
bool has_gaps(const Fields& config, const Architecture& usual, const ShapesByName& tensors) {
  const Index blocks = std::ssize(usual.blocks);
  std::map<std::string, std::set<Index>> blocks_by_kind;
  for (const auto& [name, shape] : tensors) {
    const std::optional<NumberedBlock> block = block_of(name);
    if (!block || is_auxiliary(config, name)) continue;
    const bool is_in_every_block =
        shape.size() == 2 ? is_customary(name.substr(0, name.rfind('.'))) &&
                                (usual.mixture() == nullptr || name.find("attn") != name.npos)
                          : name.ends_with("layernorm.weight");
    if (!is_in_every_block) continue;
    std::set<Index>& found = blocks_by_kind[without_numbers(name)];
    found.insert(block->number);
    if (shape.size() != 2) found.insert(0);
  }
  return std::ranges::any_of(blocks_by_kind,
                             [&](const auto& kind) { return std::ssize(kind.second) < blocks; });
}

}  // namespace

std::optional<InputError> why_unusual(const Fields& config, const Architecture& usual,
                                      const ShapesByName& tensors) {
  const std::vector<TensorShape> called_for = tensors_called_for(usual);
  const auto unmet = std::ranges::find_if(called_for, [&](const TensorShape& each) {
    return !tensors.contains(each.name) || tensors.at(each.name) != each.shape;
  });
  // Only a description tells that layers are stored transposed.
  if (unmet == called_for.end() || usual.linears().front()->transposed) return std::nullopt;

  std::set<std::string_view> known;
  for (const TensorShape& tensor : called_for) known.insert(tensor.name);
  const auto own = std::ranges::find_if(tensors, [&](const auto& each) {
    const auto& [name, shape] = each;
    return shape.size() == 2 && name.ends_with(".weight") && !known.contains(name) &&
           !is_auxiliary(config, name);
  });
  if (own == tensors.end() || has_gaps(config, usual, tensors)) return std::nullopt;

  const std::string difference =
      tensors.contains(unmet->name)
          ? fmt::format("its '{}' has shape {} in place of {}", unmet->name,
                        tensors.at(unmet->name), unmet->shape)
          : fmt::format("it has no '{}'", unmet->name);
  return config.error(
      "model_type",
      fmt::format("is '{}', but the model is of another design, which cannot be run: it has '{}', "
                  "and {}",
                  usual.family, own->first, difference),
      "compress it with a job that needs no data, such as --job fp8");
}

}  // namespace shardpress
