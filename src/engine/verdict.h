#pragma once

#include <string>
#include <vector>

#include "engine/loader_table.h"

namespace shardpress {

/// An output, described as the probes and sweep jobs of the loader table that it resembles.
struct OutputTraits {
  struct Probe {
    /// The probe's name. If the table lacks it, the worst result among `likes` counts.
    std::string name;
    std::vector<std::string> likes;
    /// A module that is stored in this way, for messages; empty if the probe is about no module.
    std::string example;
    /// The probe to use instead if transformers does not merge the experts; "" means it loads.
    std::optional<std::string> unmerged;
  };
  struct Run {
    /// Jobs of the sweep that cover one part of the output. The best of them counts.
    std::vector<std::string> jobs;
    /// The covered part's name in messages, such as "W4A16".
    std::string subject;
  };

  std::vector<Probe> probes;
  std::vector<Run> runs;
  /// A feature of the output that no run covers, if there is one.
  std::string novelty;
  /// transformers merges the model's experts into 3-D tensors as it loads them.
  bool merges_experts = false;
  /// The output will be served with tensor parallelism.
  bool is_split = false;
};

/// The engine's worst result for any feature of the output; `kLoads` only if all were tested.
[[nodiscard]] EngineVerdict verdict_of(Engine engine, const ModelFacts& model,
                                       const OutputTraits& output);

/// Replaces `verdict` by `other` if that is worse.
void worsen(EngineVerdict& verdict, const EngineVerdict& other);

}  // namespace shardpress
