#pragma once

#include <string>
#include <variant>

#include "cli/command.h"
#include "cli/help.h"
#include "recipe/job.h"
#include "selftest/selftest.h"
#include "tools/convert.h"
#include "tools/strip.h"

namespace shardpress {

struct CompressArguments {
  JobRequest request;
  bool overwrite = false;
};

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

struct EvalArguments {
  std::string model;
  std::string data;
  std::optional<std::string> reference;
  std::optional<double> max_kl;
  std::optional<Index> samples;
  std::optional<Index> length;
  /// Takes the same values as a job's `calibration.precision`.
  std::string precision = "auto";
  bool json = false;
};

struct SelftestArguments {
  selftest::Options options;
  bool json = false;
};

struct InspectArguments {
  std::string checkpoint;
  bool json = false;
};

struct DescribeArguments {
  std::string config;
};

struct VerifyArguments {
  std::string output;
  bool json = false;
};

struct DiffArguments {
  std::string a;
  std::string b;
};

/// Help or version text.
struct TextToShow {
  std::string text;
};

struct Arguments {
  std::variant<TextToShow, CompressArguments, PlanArguments, EvalArguments, SelftestArguments,
               ConvertRequest, StripRequest, InspectArguments, DescribeArguments, VerifyArguments,
               DiffArguments>
      command;
  Placement placement;
};

[[nodiscard]] CommandHelp describe_commands();

/// Throws `InputError` for a command line that cannot be parsed.
[[nodiscard]] Arguments parse_arguments(int count, const char* const* words);

// The commands. All are collective.
void run(const CompressArguments& arguments, const Context& context);
void run(const PlanArguments& arguments, const Context& context);
void run(const EvalArguments& arguments, const Context& context);
void run(const SelftestArguments& arguments, const Context& context);
void run(const ConvertRequest& request, const Context& context);
void run(const StripRequest& request, const Context& context);
void run(const InspectArguments& arguments, const Context& context);
void run(const DescribeArguments& arguments, const Context& context);
void run(const VerifyArguments& arguments, const Context& context);
void run(const DiffArguments& arguments, const Context& context);

}  // namespace shardpress
