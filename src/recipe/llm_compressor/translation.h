#pragma once

// llm-compressor's recipes, as jobs.

#include "recipe/llm_compressor/recipe_section.h"

namespace shardpress {

/// Whether a parsed job file has the stages of such a recipe.
[[nodiscard]] bool is_llm_compressor_recipe(const Json& document);

/// The job that does the same. Throws `InputError` at any modifier or argument that it would lack.
[[nodiscard]] Json translate_recipe(const Json& recipe, RecipeFile& file);

}  // namespace shardpress
