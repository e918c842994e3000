#include "cli/verify.h"

#include <fmt/core.h>

#include "base/strings.h"
#include "tools/verify.h"

namespace shardpress {

void run(const VerifyArguments& arguments, const Context& context) {
  const Verdict verdict = verify_output(context.host(), arguments.output);
  std::string text;
  for (const std::string& fault : verdict.faults) text += fault + "\n";
  for (const std::string& note : verdict.notes) text += "note: " + note + "\n";
  if (verdict.intact) {
    context.show(fmt::format("{}{} is intact: {}, {}\n", text, arguments.output,
                             counted(verdict.files, "file"), format_bytes(verdict.bytes)));
    return;
  }
  context.show(fmt::format("{}{} has {}; copy it again, or run its job again\n", text,
                           arguments.output, counted(std::ssize(verdict.faults), "fault")));
  throw FoundDifference();
}

}  // namespace shardpress
