#pragma once

// From what each set costs to the best job of a size.

#include <optional>
#include <string>

#include "plan/size_options.h"

namespace shardpress {

/// The attribute of a file of statistics that holds a survey.
constexpr const char* kSurveyAttribute = "size_survey";

struct SizeChoice {
  Job job;
  /// The report's `target_size`, as JSON.
  std::string report;
  /// Set if no mix comes near the target from below.
  std::optional<std::string> note;
};

/// The mix with the least KL that fits. Throws `InputError` if none does, and names the smallest
/// size that can be met; or if the model fits without any quantization.
[[nodiscard]] SizeChoice choose_size(const Job& asked, const SizeOptions& options,
                                     const SetCosts& costs);

/// A job of about that size, by the options' bits alone, for a plan that is made before the survey.
/// It throws what `choose_size` would.
[[nodiscard]] Job guess_size(const Job& asked, const SizeOptions& options);

/// Costs as JSON, by the names of sets and options. Reading throws an `InputError` that names
/// `where` unless it has all that the job may choose.
[[nodiscard]] Json write_costs(const SizeOptions& options, const SetCosts& costs);
[[nodiscard]] SetCosts read_costs(const SizeOptions& options, const Json& saved, const Path& where);

/// The survey in a file of statistics: its `model` and its `costs`. Throws `InputError`.
[[nodiscard]] Json read_kept_survey(const Path& file);

}  // namespace shardpress
