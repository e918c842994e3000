#pragma once

#include <set>
#include <string>
#include <vector>

#include "engine/loader_table.h"

namespace shardpress {

/// An output, in the terms of the table.
struct OutputTraits {
  struct Probe {
    /// Its name. If the table lacks that, then the worst of `likes` counts.
    std::string name;
    std::vector<std::string> likes;
    /// A module that is stored so, if it is about some modules.
    std::string example;
    /// For a probe of experts, its counterpart for an engine that does not merge them.
    std::optional<std::string> unmerged;
  };
  struct Run {
    /// Jobs of the sweep that cover one part of the output. The best of them counts.
    std::vector<std::string> jobs;
    /// "W4A16".
    std::string subject;
  };

  std::vector<Probe> probes;
  std::vector<Run> runs;
  /// What no run covers, if anything.
  std::string novelty;
  /// transformers merges the model's experts into 3-D tensors as it loads them.
  bool merges_experts = false;
  /// It will be served on several devices.
  bool is_split = false;
};

/// The worst that the engine did with anything that the output has. It loads only if all was run.
[[nodiscard]] EngineVerdict verdict_of(Engine engine, const ModelFacts& model,
                                       const OutputTraits& output);

/// Keeps the worse of the two.
void worsen(EngineVerdict& verdict, const EngineVerdict& other);

}  // namespace shardpress
