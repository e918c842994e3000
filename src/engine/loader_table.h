#pragma once

// What the loaders were measured to do: with each model type, and with each way of storing.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/loader_class.h"
#include "models/inventory.h"

namespace shardpress {

/// The sweep's results for one tiny model.
struct SweptModel {
  /// By the name of the sweep's job.
  std::map<Engine, std::map<std::string, EngineVerdict>> runs;
};

struct ModelFacts {
  /// The config's `model_type`.
  std::string type;
  std::vector<LoaderClass> classes;
  /// Sets of layers that vLLM fuses, as the last parts of their names.
  std::vector<std::vector<std::string>> fused;
  /// The swept models that are most like this one.
  std::vector<SweptModel> swept;
  /// If they are only its relatives, how it differs. Their failures then count, and no success.
  std::string difference;
};

[[nodiscard]] ModelFacts look_up_model(const Fields& config, const Inventory& model);

/// A probe is one way of storing, run on a Llama or a Qwen3-MoE. `is_split` asks for the run on
/// two tensor-parallel ranks, where there is one.
[[nodiscard]] std::optional<EngineVerdict> look_up_probe(const std::string& name, Engine engine,
                                                         bool is_split);

}  // namespace shardpress
