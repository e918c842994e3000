#pragma once

#include "engine/loader_table.h"

namespace shardpress {

/// Corrects an inventory that was taken by names: joins the sets that vLLM fuses, and leaves
/// alone the layers that a loader cannot take quantized.
void correct_inventory(const ModelFacts& facts, Inventory& model);

/// Whether the engine builds this module of a checkpoint so that it cannot be quantized.
[[nodiscard]] bool needs_dense(const LoaderClass& loader, const std::string& module,
                               bool is_backbone);

}  // namespace shardpress
