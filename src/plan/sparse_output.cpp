#include "plan/sparse_output.h"

#include <fmt/core.h>

#include "plan/quantization_limits.h"
#include "stream/masking.h"

namespace shardpress {

void check_maskable(const Job& job, const StoredModel& model, const Plan& plan, Log& log) {
  const std::string format(name_of(job.format->bitmask.value()));
  for (const LinearSpec* linear : model.inventory().linears()) {
    const std::optional<QuantizedLayout> layout = plan.layout_of(linear->module);
    if (!layout || !layout->packed) continue;
    throw InputError(job.name,
                     fmt::format("{} masks floats, INT8 and FP8, but {} would be packed ({})",
                                 format, linear->module, layout->describe()),
                     "use W8A8 or FP8_DYNAMIC, or remove 'format'");
  }
  if (!plan.method.prunes() && !plan.method.quantizes()) {
    throw InputError(job.name, format + " has nothing to mask in this job",
                     "add 'prune', or remove 'format'");
  }
  const bool makes_two_of_four =
      std::ranges::all_of(model.inventory().linears(), [&](const LinearSpec* linear) {
        const Pruning* pruning = plan.method.pruning_of(linear->module);
        if (pruning == nullptr) return !plan.method.changes(linear->module);
        const std::optional<SparsityPattern>& pattern = pruning->pattern;
        return pattern && 4 % pattern->period == 0 && 2 * pattern->kept <= pattern->period;
      });
  if (job.format->bitmask == BitmaskFormat::kTwoOfFour) {
    if (!makes_two_of_four) {
      throw InputError(job.name, format + " holds 2:4 weights only",
                       "use --set prune.pattern=2:4, or the format sparse-bitmask");
    }
    if (model.inventory().has_conv1d()) {
      throw InputError(job.name,
                       format + " masks along stored rows, and Conv1D layers are transposed",
                       "use the format sparse-bitmask");
    }
  }
  warn_or_refuse(job, unread_by_loaders(*job.format->bitmask), "remove 'format' to store the zeros",
                 log);
}

}  // namespace shardpress
