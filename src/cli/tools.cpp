// The commands that run one tool and summarize its result.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/arguments.h"
#include "tools/diff.h"
#include "tools/source.h"
#include "tools/verify.h"

namespace shardpress {
namespace {

std::string verdict_text(const Verdict& verdict, const std::string& output) {
  std::string text;
  for (const std::string& fault : verdict.faults) text += fault + "\n";
  for (const std::string& note : verdict.notes) text += "note: " + note + "\n";
  if (verdict.intact) {
    return fmt::format("{}{} is intact: {}, {}\n", text, output, counted(verdict.files, "file"),
                       format_bytes(verdict.bytes));
  }
  return fmt::format("{}{} has {}; copy it again, or run its job again\n", text, output,
                     counted(std::ssize(verdict.faults), "fault"));
}

}  // namespace

void run(const ConvertRequest& request, const Context& context) {
  const Stopwatch watch;
  const ConvertSummary summary = convert(context.host(), request);
  context.print(fmt::format("wrote {} in {}: {} in {}, from the source's {}\n", request.output,
                            format_duration(watch.seconds()), format_bytes(summary.output_bytes),
                            counted(summary.shards, "file"), format_bytes(summary.source_bytes)));
}

void run(const StripRequest& request, const Context& context) {
  const StripSummary summary = strip(context.host(), request);
  context.print(fmt::format("wrote {}: emptied {}, which leaves {} of {}\n", summary.output,
                            counted(summary.emptied, "tensor"), format_bytes(summary.output_bytes),
                            format_bytes(summary.source_bytes)));
}

void run(const VerifyArguments& arguments, const Context& context) {
  const Verdict verdict = verify_output(context.host(), arguments.output);
  if (arguments.json) {
    context.print(pretty({{"intact", verdict.intact},
                          {"files", verdict.files},
                          {"bytes", verdict.bytes},
                          {"faults", verdict.faults},
                          {"notes", verdict.notes}}));
  } else {
    context.show(verdict_text(verdict, arguments.output));
  }
  if (!verdict.intact) throw FoundDifference();
}

void run(const DiffArguments& arguments, const Context& context) {
  const LogicalCheckpoint a = open_on_all_ranks(context.host(), arguments.a);
  const LogicalCheckpoint b = open_on_all_ranks(context.host(), arguments.b);
  const Comparison comparison = compare(context.host(), a, b);
  std::string text;
  for (const auto& [tensor, how] : comparison.differences) {
    text += fmt::format("{}: {}\n", tensor, how);
  }
  if (comparison.unmatched_scales > 0) {
    text += fmt::format("note: skipped {} of activations that only one side has\n",
                        counted(comparison.unmatched_scales, "scale"));
  }
  text += fmt::format("{}: {} different, {} equal", counted(comparison.tensors, "tensor"),
                      comparison.differences.size(),
                      comparison.tensors - std::ssize(comparison.differences));
  if (comparison.stored_differently > 0) {
    text += fmt::format(" ({} of those stored in another way)", comparison.stored_differently);
  }
  context.show(text + "\n");
  if (!comparison.differences.empty()) throw FoundDifference();
}

}  // namespace shardpress
