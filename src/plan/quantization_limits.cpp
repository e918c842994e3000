#include "plan/quantization_limits.h"

#include <fmt/core.h>

#include "models/tensor_names.h"

namespace shardpress {
namespace {

constexpr Index kSmallestAutomaticGroup = 16;

// Why groups of this size do not fit, if they do not.
std::optional<std::string> group_misfit(Index size, const std::vector<Target>& targets) {
  for (const auto& [linear, row_slices, slices] : targets) {
    if (linear->columns / slices % size == 0) continue;
    return fmt::format("groups of {} do not divide the {} columns of {}{}", size,
                       linear->columns / slices, linear->module,
                       slices > 1 ? fmt::format(" on each of {} serving devices", slices) : "");
  }
  return std::nullopt;
}

}  // namespace

Target served_as(const LinearSpec& linear, Index devices, Index kv_heads) {
  const Split split = split_of(linear.module);
  if (split == Split::kColumns) return {&linear, 1, devices};
  if (split == Split::kRows) return {&linear, devices, 1};
  // With more devices than key-value heads, those are repeated.
  return {&linear, split == Split::kKeyValueHeads ? std::min(devices, kv_heads) : 1, 1};
}

void warn_or_refuse(const Job& job, const std::string& problem, const std::string& remedy,
                    Log& log) {
  if (job.method.strict) throw InputError(job.name, problem + ", and the job is strict", remedy);
  log.warn(problem + "; " + remedy);
}

void choose_group_size(const Job& job, const std::vector<Target>& targets,
                       Quantization& quantization, Log& log) {
  WeightFormat& format = quantization.scheme.weights;
  if (format.granularity != Granularity::kGroup) return;
  if (!format.has_free_groups()) {
    const std::optional<std::string> problem = group_misfit(format.group_size, targets);
    if (!problem) return;
    throw InputError(job.name,
                     fmt::format("{}, and {} has no others", *problem, quantization.scheme.name),
                     "add the module to 'ignore', or give it FP8_DYNAMIC in 'overrides'");
  }
  if (quantization.group_size == -1) {
    format.granularity = Granularity::kChannel;
    return;
  }
  Index fitting = format.group_size;
  while (fitting >= kSmallestAutomaticGroup && group_misfit(fitting, targets)) fitting /= 2;
  const bool any_fits = fitting >= kSmallestAutomaticGroup;

  format.group_size = quantization.group_size.value_or(format.group_size);
  const std::optional<std::string> problem = group_misfit(format.group_size, targets);
  if (!problem) return;
  if (quantization.group_size || !any_fits) {
    const std::string setting = quantization.is_override ? "set the override's quantize.group_size="
                                                         : "use --set quantize.group_size=";
    throw InputError(job.name, *problem,
                     setting + (any_fits ? std::to_string(fitting) : "-1, for one scale per row"));
  }
  log.info(fmt::format("{}; using groups of {}", *problem, fitting));
  format.group_size = fitting;
}

}  // namespace shardpress
