#pragma once

#include "cli/command.h"
#include "recipe/job.h"

namespace shardpress {

struct CompressArguments {
  JobRequest request;
  bool overwrite = false;
};

void run(const CompressArguments& arguments, const Context& context);

}  // namespace shardpress
