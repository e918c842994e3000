#pragma once

#include "cli/command.h"
#include "tools/strip.h"

namespace shardpress {

void run(const StripRequest& request, const Context& context);

}  // namespace shardpress
