#pragma once

#include "cli/command.h"
#include "cli/compress.h"

namespace shardpress {

struct PlanArguments {
  CompressArguments job;
  /// Where the job would run. `plan` itself needs no GPU.
  Placement placement;
  int ranks = 1;
  std::optional<int> ranks_per_node;
  std::string rates;
  bool json = false;
  bool sbatch = false;
};

void run(const PlanArguments& arguments, const Context& context);

}  // namespace shardpress
