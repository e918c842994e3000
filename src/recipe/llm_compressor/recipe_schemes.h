#pragma once

// The arguments that all of llm-compressor's quantizing modifiers share.

#include "recipe/llm_compressor/layer_groups.h"
#include "recipe/llm_compressor/recipe_section.h"

namespace shardpress {

/// A modifier's `targets`, which by default are all linear layers.
[[nodiscard]] std::vector<std::string> read_targets(RecipeSection& modifier);

/// Its `scheme` or `config_groups`, with their observers. Each group's section starts as `method`.
[[nodiscard]] std::vector<LayerGroup> read_scheme_groups(RecipeSection& modifier,
                                                         const Json& method);

/// Whether it has a `kv_cache_scheme`, which must be the one that shardpress has.
[[nodiscard]] bool read_cache_scheme(RecipeSection& modifier);

/// The job's `quantize.order` for an `actorder`; nothing if that is absent.
[[nodiscard]] std::optional<std::string> read_order(RecipeSection& holder);

}  // namespace shardpress
