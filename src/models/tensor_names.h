#pragma once

// What the customary names of tensors say, in any architecture.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/range.h"

namespace shardpress {

constexpr std::string_view kWeightSuffix = ".weight";

/// The parts of a name between its dots.
[[nodiscard]] std::vector<std::string_view> parts_of(std::string_view name);
[[nodiscard]] std::string_view last_part(std::string_view name);
/// A tensor's name without its last part.
[[nodiscard]] std::string module_of(std::string_view tensor);
/// Whether a name ends with a dot and then `parts`.
[[nodiscard]] bool ends_with_parts(std::string_view name, std::string_view parts);
[[nodiscard]] bool is_number(std::string_view part);

/// "model.layers.*.mlp.experts.*.w1.weight": each part that is a number becomes a star.
[[nodiscard]] std::string without_numbers(std::string_view name);
/// Alphabetical order, except that block 2 comes before block 10.
[[nodiscard]] bool comes_before(std::string_view left, std::string_view right);

struct NumberedBlock {
  /// "model.layers.7."
  std::string prefix;
  Index number;
};
[[nodiscard]] std::optional<NumberedBlock> block_of(std::string_view name);

/// The part that places a module in a vision or audio tower, or in its projector; else empty.
[[nodiscard]] std::string_view tower_of(std::string_view name);
/// "model.layers.7.mlp.experts", for a module of one of those experts; else empty.
[[nodiscard]] std::string experts_of(std::string_view name);

/// Whether a matrix of this name is a linear layer of a numbered block, other than a router.
[[nodiscard]] bool is_block_linear(std::string_view name);
/// Whether a matrix is a linear layer, other than a router, of the block with this prefix.
[[nodiscard]] bool is_linear_within(std::string_view prefix, std::string_view name);
/// Whether a module belongs to a head for speculative decoding.
[[nodiscard]] bool is_in_draft_head(std::string_view name);
/// Whether a linear layer is one of the small, sensitive ones that published recipes leave dense.
[[nodiscard]] bool is_dense_by_custom(std::string_view module);
/// Whether a module has one of the usual names of attention's and an MLP's layers.
[[nodiscard]] bool is_customary(std::string_view module);

/// How serving engines share a layer out among devices.
enum class Split : std::uint8_t { kNone, kRows, kKeyValueHeads, kColumns };
[[nodiscard]] Split split_of(std::string_view module);

/// A name that layers share exactly if serving engines fuse them into one.
[[nodiscard]] std::string fused_name(std::string_view module);

}  // namespace shardpress
