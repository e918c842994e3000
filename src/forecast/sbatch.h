#pragma once

#include <string>
#include <vector>
#include "forecast/forecast.h"

namespace shardpress {

/// A Slurm script that asks for what the forecast needs, and runs this program with `arguments`
/// from the current folder.
[[nodiscard]] std::string write_sbatch(const Forecast& forecast,
                                       const std::vector<std::string>& arguments);

}  // namespace shardpress
