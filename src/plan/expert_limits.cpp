#include "plan/expert_limits.h"

#include <fmt/core.h>

#include "base/regex.h"

namespace shardpress {
namespace {

bool is_asked_for(const Job& job, const std::string& tensor) {
  const auto is_named = [&](const std::vector<ModulePattern>& patterns) {
    return std::ranges::any_of(patterns, [&](const ModulePattern& pattern) {
      return pattern.matches(tensor) || pattern.matches(tensor.substr(0, tensor.rfind('.')));
    });
  };
  return !is_named(job.ignore) && (job.method.quantization || job.method.pruning ||
                                   is_named(job.override_matches) || is_named(job.pruning_matches));
}

// An entry for the same module in every block. Without backslashes, it is the same in JSON.
std::string ignore_entry(std::string_view tensor) {
  std::string entry = "re:.*";
  for (const std::string_view part : parts_of(tensor.substr(0, tensor.rfind('.')))) {
    if (is_number(part)) {
      entry = "re:.*";
    } else {
      entry.append(escape_regex(part)).append("[.]");
    }
  }
  return entry;
}

}  // namespace

void check_experts(const Job& job, const StoredModel& model) {
  for (const std::string& name : model.inventory().unsplit_experts) {
    if (job.is_continued || !is_asked_for(job, name)) continue;
    const SourceTensor& tensor = model.checkpoint().tensor(name);
    throw InputError(
        tensor.file,
        fmt::format("tensor '{}' of shape {} holds experts in a layout that is not known for a "
                    "'{}' model, so they cannot be compressed",
                    name, format_shape(tensor.shape), model.inventory().family),
        fmt::format("save the model with a matrix for each expert and projection, or leave the "
                    "experts as they are by adding '{}' to 'ignore'",
                    ignore_entry(name)));
  }
}

}  // namespace shardpress
