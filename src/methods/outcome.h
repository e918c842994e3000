#pragma once

#include <optional>
#include <vector>

#include <array>
#include <bitset>
#include <cstdint>
#include "device/backend.h"
#include "methods/method.h"
#include "models/architecture.h"

namespace shardpress {

/// What was done because a Hessian could not be factored, from the least change to the most.
enum class Fallback { kNone, kDampingRaised, kUncorrected, kPrunedByWanda, kRoundedToNearest };

/// The job's keys whose effect can be undone, in the order in which they act.
enum Refinement : std::uint8_t {
  kSmoothing,
  kCorrection,
  kPruningPasses,
  kSearchedScales,
  kRoundingPasses
};
constexpr std::array kRefinementKeys{"smooth", "correct", "prune.passes", "quantize.scales",
                                     "quantize.passes"};

/// What happened to a layer. It is the same on every rank, and plain data but for its `spec`.
struct LayerOutcome {
  const LinearSpec* spec;
  Index zeros = 0;
  /// The damping with which its Hessian was last factored, if it was.
  std::optional<double> damping;
  Fallback fallback = Fallback::kNone;
  /// See `relative_output_error`.
  std::optional<double> output_error;
  bool had_hessian = false;
  /// The exponent with which its inputs were smoothed.
  std::optional<double> smoothing;
  /// The share of the correcting step that it took.
  std::optional<double> correction;
  /// Each `Refinement` that did worse on held-out samples.
  std::bitset<kRefinementKeys.size()> declined;
  /// The zeros that it came with, if a solver was to fill them in.
  Index zeros_at_risk = 0;
  /// The tokens that it was calibrated on, borrowed ones included, if they are few or an expert's.
  std::optional<Index> tokens;
  /// See `Tally`.
  std::optional<double> weight_error;
};

/// The tokens that an expert was calibrated on.
struct ExpertOutcome {
  const BlockSpec* spec;
  Index routed;
  Index borrowed;
};

struct WeightCounts {
  Index zeros;
  /// A scale that is not finite shows here too, in the weights that it decodes.
  Index non_finite;
};

/// Collective. The counts for each matrix, over all ranks' rows.
[[nodiscard]] std::vector<WeightCounts> count_weights(Worker worker,
                                                      const std::vector<Matrix>& matrices);

[[nodiscard]] RunError too_large_for_type(const std::string& source, const std::string& module,
                                          FloatType type);

}  // namespace shardpress
