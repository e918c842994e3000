#pragma once

// The list of dense modules in Model Optimizer's description, which engines read in different ways.

#include <string>
#include <vector>

#include "engine/engine.h"

namespace shardpress {

/// Sorted entries for the dense modules, each for the widest subtree that has no quantized one.
[[nodiscard]] std::vector<std::string> list_exclusions(const std::vector<std::string>& dense,
                                                       const std::vector<std::string>& quantized);

/// A verdict for each engine that would take one of the quantized modules to be excluded.
[[nodiscard]] EngineVerdicts misread_exclusions(const std::vector<std::string>& entries,
                                                const std::vector<std::string>& quantized,
                                                bool is_mixed);

}  // namespace shardpress
