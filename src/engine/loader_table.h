#pragma once

// What the engines' loaders were measured to do with each model type and each storage format.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/loader_class.h"
#include "models/inventory.h"

namespace shardpress {

/// The lines of loaders.jsonl, which scripts/sweep.sh writes.
[[nodiscard]] std::vector<std::string_view> table_rows();

/// The verdicts of scripts/sweep.sh on one tiny model, by engine and then by the sweep's job.
using SweptModel = std::map<Engine, std::map<std::string, EngineVerdict>>;

struct ModelFacts {
  /// The config's `model_type`.
  std::string type;
  std::vector<LoaderClass> classes;
  /// Sets of layers that vLLM fuses, as the last parts of their names.
  std::vector<std::vector<std::string>> fused;
  /// The swept models that are most like this one.
  std::vector<SweptModel> swept;
  /// If `swept` holds only related models, how this one differs. Then only their failures count.
  std::string difference;
};

[[nodiscard]] ModelFacts look_up_model(const Fields& config, const Inventory& model);

/// A probe is one storage format, tested on a Llama or a Qwen3-MoE. `is_split` asks for the run on
/// two tensor-parallel ranks, where there is one.
[[nodiscard]] std::optional<EngineVerdict> look_up_probe(const std::string& name, Engine engine,
                                                         bool is_split);

/// What an engine did with a family or a type in a format that has rows of its own.
[[nodiscard]] EngineVerdict look_up_format(std::string_view format, const std::string& subject,
                                           Engine engine);

/// Corrects an inventory that was taken by names: joins the sets that vLLM fuses, and leaves
/// alone the layers that a loader cannot take quantized.
void correct_inventory(const ModelFacts& facts, Inventory& model);

/// Whether the engine builds this module of a checkpoint so that it cannot be quantized.
[[nodiscard]] bool needs_dense(const LoaderClass& loader, const std::string& module,
                               bool is_backbone);

}  // namespace shardpress
