#pragma once

#include <string>
#include <variant>

#include "cli/compress.h"
#include "cli/convert.h"
#include "cli/diff.h"
#include "cli/eval.h"
#include "cli/help.h"
#include "cli/inspect.h"
#include "cli/plan.h"
#include "cli/selftest.h"
#include "cli/strip.h"
#include "cli/verify.h"

namespace shardpress {

/// Help or version text.
struct TextToShow {
  std::string text;
};

struct Arguments {
  std::variant<TextToShow, CompressArguments, PlanArguments, EvalArguments, SelftestArguments,
               ConvertRequest, StripRequest, InspectArguments, VerifyArguments, DiffArguments>
      command;
  Placement placement;
};

[[nodiscard]] CommandHelp describe_commands();

/// Throws `InputError` for a command line that cannot be parsed.
[[nodiscard]] Arguments parse_arguments(int count, const char* const* words);

}  // namespace shardpress
