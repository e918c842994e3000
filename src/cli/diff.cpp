#include "cli/diff.h"

#include <fmt/core.h>

#include "base/strings.h"
#include "tools/diff.h"
#include "tools/source.h"

namespace shardpress {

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
