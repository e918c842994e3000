#include "job/quantization_limits.h"

#include <fmt/core.h>

#include "base/dtype.h"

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

void check_blocks(const Job& job, const std::vector<Target>& targets, const WeightFormat& format,
                  Log& log) {
  const auto find_partial = [&](bool once_split) {
    return std::ranges::find_if(targets, [&](const Target& target) {
      return target.linear->rows / (once_split ? target.row_slices : 1) % format.block_rows != 0 ||
             target.linear->columns / (once_split ? target.column_slices : 1) % format.group_size !=
                 0;
    });
  };
  auto partial = find_partial(false);
  std::string trouble = ": vLLM refuses those in a fused or split layer, and transformers ";
  trouble += job.format == Format::kNativeFp8 ? "silently gives them the wrong scales"
                                              : "fails on partial columns";
  if (partial == targets.end()) {
    partial = find_partial(true);
    trouble = fmt::format(" on {} serving devices, which vLLM refuses", job.serve_tp);
  }
  if (partial == targets.end()) return;
  const LinearSpec& linear = *partial->linear;
  warn_or_refuse(job,
                 fmt::format("{} is {}x{}, which leaves partial blocks{}", linear.module,
                             linear.rows, linear.columns, trouble),
                 "FP8_DYNAMIC in compressed-tensors suits any shape", log);
}

}  // namespace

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

void check_loader_limits(const Job& job, const std::vector<Target>& targets, const Scheme& scheme,
                         FloatType type, Log& log) {
  constexpr std::array<Index, 3> kMarlinGroups{32, 64, 128};
  const WeightFormat& format = scheme.weights;
  if (scheme.name == "W4AFP8" && format != scheme_named("W4AFP8").weights) {
    warn_or_refuse(job,
                   "transformers loads W4AFP8 with any groups, but vLLM only with groups of 128",
                   "use those, or W4A16", log);
  } else if (format.has_free_groups() &&
             std::ranges::count(kMarlinGroups, format.group_size) == 0) {
    warn_or_refuse(job,
                   fmt::format("transformers loads groups of {}, but vLLM's Marlin kernel does not",
                               format.group_size),
                   "it takes 32, 64, 128 or whole rows", log);
  }
  if (format.granularity == Granularity::kBlock) check_blocks(job, targets, format, log);
  if (format.decoded_type(type) != type) {
    warn_or_refuse(job,
                   fmt::format("transformers decodes {} to bfloat16, and fails in a {} model",
                               format.describe(), torch_name(type)),
                   "remove 'dtype', or load the model as bfloat16", log);
  }
}

}  // namespace shardpress
