#pragma once

#include <optional>
#include <string>

#include "cli/command.h"

namespace shardpress {

struct EvalArguments {
  std::string model;
  std::string data;
  std::optional<std::string> reference;
  std::optional<Index> samples;
  std::optional<Index> length;
  /// Takes the same values as a job's `calibration.precision`.
  std::string precision = "auto";
  bool json = false;
};

void run(const EvalArguments& arguments, const Context& context);

}  // namespace shardpress
